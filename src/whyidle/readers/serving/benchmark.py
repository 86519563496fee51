"""Reads the results of `vllm bench serve`, and of the load generators that copy its format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from whyidle.model.serving import ServerFile, blank_serving
from whyidle.model.summary import Latency, Serving
from whyidle.readers.stream import InputFile

RESULT_KEY = re.compile(rb'"(?:output_throughput|total_output_tokens)"\s*:')
LARGEST_BYTES = 512 << 20
REACHED_SHARE = 0.7  # A run's first and last requests have less company.


def read_benchmarks(file: InputFile) -> ServerFile:
    text = b"".join(file.chunks("a benchmark", LARGEST_BYTES)).decode(errors="replace")
    served = ServerFile("a serving benchmark")
    try:
        for fields in _objects(text):
            if isinstance(fields, dict) and _number(fields, "output_throughput") is not None:
                served.benchmarks.append(_serving(fields))
    except (ValueError, RecursionError) as error:
        if not served.benchmarks:
            raise file.error(f"the benchmark is damaged (not JSON: {error})") from None
        served.gaps.append(file.truncation_gap())
    if not served.benchmarks:
        raise file.error("a benchmark with no number for output_throughput")
    return served


def _objects(text: str) -> Iterator[Any]:
    """One, a list of them, or one after another."""
    decoder, rest = json.JSONDecoder(), text.strip()
    while rest:
        value, end = decoder.raw_decode(rest)
        yield from value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip()


def _number(fields: dict[str, Any], name: str) -> float | None:
    value = fields.get(name)
    return float(value) if type(value) in (int, float) and 0 <= value < 1e18 else None  # type: ignore[arg-type,operator]


def _latency(fields: dict[str, Any], *names: str) -> Latency:
    def figure(statistic: str) -> float | None:
        """A key with no unit is in seconds."""
        for key in (f"{statistic}_{name}" for name in names):
            if (time_ms := _number(fields, f"{key}_ms")) is not None:
                return time_ms
            if (time_s := _number(fields, key)) is not None:
                return 1000 * time_s
        return None

    each = fields.get(f"{names[0]}s")
    each_s = [its for its in each if _number({"": its}, "")] if isinstance(each, list) else []
    return Latency(
        mean=figure("mean"),
        median=figure("median") or figure("p50"),
        p95=figure("p95") or (1000 * float(np.percentile(each_s, 95)) if each_s else None),
        p99=figure("p99"),
        bounds=None,
    )


def _serving(fields: dict[str, Any]) -> Serving:
    serving, requests = blank_serving("a benchmark"), _number(fields, "completed")
    generated, prompts = (
        _number(fields, "total_output_tokens"),
        _number(fields, "total_input_tokens"),
    )
    ttft, e2e = _latency(fields, "ttft"), _latency(fields, "e2el", "e2e_latency")
    per_token = _latency(fields, "tpot")
    token_ms, duration_s = per_token["mean"] or per_token["median"], _number(fields, "duration")
    serving["model"] = str(model) if (model := fields.get("model_id")) else None
    serving["requests"] = None if requests is None else int(requests)
    serving["generated_tokens"] = None if generated is None else int(generated)
    serving["duration_s"], serving["ttft_ms"], serving["e2e_ms"] = duration_s, ttft, e2e
    serving["output_tokens_per_s"] = _number(fields, "output_throughput") or None
    serving["decode_tokens_per_s"] = 1000 / token_ms if token_ms else None
    asked, rate = _number(fields, "num_prompts"), _number(fields, "request_rate")
    failed = _number(fields, "failed") or (asked and requests is not None and asked - requests)
    serving["failed_requests"] = None if failed is None else max(int(failed), 0)
    if requests:
        serving["prompt_length"] = prompts and prompts / requests
        serving["output_length"] = generated and generated / requests
        if (first_ms := ttft["mean"] or ttft["median"]) and generated:
            decode_s = (token_ms or 0) * max(generated - requests, 0) / 1000
            serving["phases_s"] = {"first_token": first_ms * requests / 1000, "decode": decode_s}
        if rate and duration_s and requests / duration_s >= REACHED_SHARE * rate:
            serving["requests_per_s"] = rate
    # By Little's law. A limit that was not reached says nothing of the load.
    mean = sum(serving["phases_s"].values()) / duration_s if duration_s else 0
    limit = _number(fields, "max_concurrency") or None
    serving["concurrency"] = mean if mean and (not limit or mean < REACHED_SHARE * limit) else limit
    return serving
