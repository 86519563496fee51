"""Reads the results of `vllm bench serve`, and of the load generators that copy its format."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from whyidle.model.gaps import Gap, GapId
from whyidle.model.serving import ServerFile, blank_serving, is_a_measurement
from whyidle.model.summary import Latency, Serving
from whyidle.readers.json_values import whole_json
from whyidle.readers.serving.reconcile import reconcile
from whyidle.readers.stream import InputFile
from whyidle.units import count

RESULT_KEY = re.compile(rb'"(?:output_throughput|total_output_tokens)"\s*:')
LARGEST_BYTES = 512 << 20
MOST_RESULTS = 10_000
# A target rate or concurrency counts as reached at this share, as a run ramps up and drains.
REACHED_SHARE = 0.7

_VALUE_START = re.compile(r"\S")


def read_benchmarks(file: InputFile) -> ServerFile:
    """Return every benchmark result in the file, up to any damage."""
    text = whole_json(file, "a benchmark", LARGEST_BYTES).decode(errors="replace")
    results = ServerFile("a serving benchmark")
    doubts = []
    value_count = 0
    try:
        for value_count, fields in enumerate(_json_values(text), 1):
            if isinstance(fields, dict) and _number(fields.get("output_throughput")) is not None:
                serving, its_doubts = _read_result(fields)
                results.benchmarks.append(serving)
                doubts += its_doubts
            if value_count > MOST_RESULTS:
                break
    except ValueError as error:
        if not results.benchmarks:
            raise file.error(f"the benchmark is damaged (not JSON: {error})") from None
        results.gaps.append(file.truncation_gap())
    if value_count > MOST_RESULTS:
        raise file.error(f"over the limit of {MOST_RESULTS:,} results for a benchmark")
    if not results.benchmarks:
        raise file.error("a benchmark with no number for output_throughput")
    if doubts:
        what = f"{count(len(doubts), 'field')} of {file.path.name}, at odds with the rest"
        results.gaps.append(Gap(GapId.DISAGREEING_FIELDS, what, doubts[0]))
    return results


def _json_values(text: str) -> Iterator[Any]:
    """Yield the values of a text that holds one, a list of them, or one after another."""
    decoder = json.JSONDecoder()
    end = 0
    while start := _VALUE_START.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        if isinstance(value, list):
            yield from value
        else:
            yield value


def _read_result(fields: dict[str, Any]) -> tuple[Serving, list[str]]:
    """Return one run's figures, and why any of its fields was not believed."""
    serving = blank_serving("a benchmark")
    if fields.get("model_id"):
        serving["model"] = str(fields["model_id"])
    serving["duration_s"] = _number(fields.get("duration"))
    serving["ttft_ms"] = _latency(fields, "ttft")
    serving["e2e_ms"] = _latency(fields, "e2el", "e2e_latency")
    serving["output_tokens_per_s"] = _number(fields.get("output_throughput")) or None

    requests = _number(fields.get("completed"))
    generated_tokens = _number(fields.get("total_output_tokens"))
    prompt_tokens = _number(fields.get("total_input_tokens"))
    if requests is not None:
        serving["requests"] = int(requests)
    if generated_tokens is not None:
        serving["generated_tokens"] = int(generated_tokens)
    serving["failed_requests"] = _failed_requests(fields, requests)
    rate = _number(fields.get("request_rate"))
    if requests:
        if prompt_tokens is not None:
            serving["prompt_length"] = prompt_tokens / requests
        if generated_tokens is not None:
            serving["output_length"] = generated_tokens / requests
        duration_s = serving["duration_s"]
        if rate and duration_s and requests / duration_s >= REACHED_SHARE * rate:
            serving["requests_per_s"] = rate

    limit = _number(fields.get("max_concurrency")) or None
    doubts = reconcile(serving, _latency(fields, "tpot"), limit)
    is_unpaced = fields.get("request_rate") in ("inf", "Infinity", math.inf)
    if limit and is_unpaced and not serving["ttft_ms"]["mean"]:
        # Little's law holds for means, and a median may be far from one.
        serving["concurrency"] = min(limit, requests or limit)
    else:
        serving["concurrency"] = _concurrency(serving, limit)
    return serving, doubts


def _failed_requests(fields: dict[str, Any], completed: float | None) -> int | None:
    """Return the reported failures, or else how many of the prompts did not complete."""
    failed = _number(fields.get("failed"))
    if failed:
        return int(failed)
    prompts = _number(fields.get("num_prompts"))
    if prompts is None:
        return None
    if completed is None:
        return 0
    return max(int(prompts - completed), 0)


def _concurrency(serving: Serving, limit: float | None) -> float | None:
    """Return the limit if it was reached, or else the mean concurrency, by Little's law."""
    if not serving["duration_s"]:
        return limit
    mean = sum(serving["phases_s"].values()) / serving["duration_s"]
    if mean and (not limit or mean < REACHED_SHARE * limit):
        return mean
    return limit


def _latency(fields: dict[str, Any], *names: str) -> Latency:
    """Return the statistics of one latency, which load generators call by any of these names."""

    def statistic_ms(statistic: str) -> float | None:
        for name in names:
            time_ms = _number(fields.get(f"{statistic}_{name}_ms"))
            if time_ms is not None:
                return time_ms
            time_s = _number(fields.get(f"{statistic}_{name}"))  # A key with no unit is in seconds.
            if time_s is not None:
                return 1000 * time_s
        return None

    return Latency(
        mean=statistic_ms("mean"),
        median=statistic_ms("median") or statistic_ms("p50"),
        p95=statistic_ms("p95") or _p95_ms(fields.get(f"{names[0]}s")),
        p99=statistic_ms("p99"),
        bounds=None,
    )


def _p95_ms(per_request_s: Any) -> float | None:
    if not isinstance(per_request_s, list):
        return None
    times_s = [time_s for time_s in per_request_s if _number(time_s)]
    if not times_s:
        return None
    return 1000 * float(np.percentile(times_s, 95))


def _number(value: Any) -> float | None:
    if type(value) in (int, float) and is_a_measurement(value):
        return float(value)
    return None
