"""Reads the Prometheus metrics of vLLM, SGLang and llama.cpp, under one set of names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from whyidle.model.serving import Scrape

METRIC = re.compile(r"^[ \t]*(vllm|sglang|llamacpp)[:_](\w+)(?=[{ \t])", re.MULTILINE)
SERVERS = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}

_STARTED = "process_start_time_seconds"
# Where a server has several names for one thing, the first that it uses counts.
_NAMES = {
    "running": ("num_requests_running", "num_running_reqs", "requests_processing"),
    "waiting": ("num_requests_waiting", "num_queue_reqs", "requests_deferred"),
    "kv_cache": (
        "kv_cache_usage_perc",
        "gpu_cache_usage_perc",
        "token_usage",
        "kv_cache_usage_ratio",
    ),
    "preemptions": ("num_preemptions_total", "num_retracted_requests_total"),
    "retracted": ("num_retracted_reqs",),
    "prompt_tokens": ("prompt_tokens_total",),
    "generated_tokens": (
        "generation_tokens_total",
        "tokens_predicted_total",
        "request_generation_tokens_sum",
    ),
    "iterations": ("iteration_tokens_total_count", "n_decode_total"),
    "busy_slots": ("n_busy_slots_per_decode",),
    "prefill_s": ("prompt_seconds_total",),
    "decode_s": ("tokens_predicted_seconds_total",),
    "started_unix_s": (_STARTED,),
}
_HISTOGRAMS = {
    "queue": ("request_queue_time_seconds", "queue_time_seconds", "time_in_queue_requests"),
    "ttft": ("time_to_first_token_seconds",),
    "e2e": ("e2e_request_latency_seconds",),
    "prefill": ("request_prefill_time_seconds",),
    "decode": ("request_decode_time_seconds",),
    "between_tokens": ("inter_token_latency_seconds", "time_per_output_token_seconds"),
    "prompt": ("request_prompt_tokens",),
    "output": ("request_generation_tokens",),
}
_WITH_PERCENTILES = ("queue", "ttft", "e2e")
_NAMES |= {
    f"{ours}.{part}": tuple(f"{name}_{part}" for name in theirs)
    for ours, theirs in _HISTOGRAMS.items()
    for part in ("sum", "count", "bucket")[: 3 if ours in _WITH_PERCENTILES else 2]
}
_WANTED = {name for names in _NAMES.values() for name in names}
_HIGHEST = ("kv_cache", "started_unix_s", "busy_slots")  # The rest are added up over engines.


def read_scrapes(lines: Iterable[str]) -> tuple[list[Scrape], int]:
    """One, or several in a row; and how many of their lines were garbled."""
    from prometheus_client.parser import text_string_to_metric_families

    pages: list[dict[object, tuple[str | None, str, Any]]] = [{}]
    garbled, headings = 0, set[str]()
    for line in lines:
        if line.startswith("# TYPE "):
            if line in headings:
                pages.append({})
                headings.clear()
            headings.add(line)
        metric = METRIC.match(line)
        server, name = metric.groups() if metric else (None, line.partition(" ")[0])
        if name not in _WANTED or not (metric or name == _STARTED):
            continue
        try:
            (family,) = text_string_to_metric_families(line.strip())
            (sample,) = family.samples
        except (ValueError, IndexError):
            garbled += 1
            continue
        series = (name, *sorted(sample.labels.items()))
        if series in pages[-1]:
            pages.append({})
            headings.clear()
        pages[-1][series] = server, name, sample
    return [scrape for page in pages for scrape in _scrape(list(page.values()))], garbled


def _scrape(samples: list[tuple[str | None, str, Any]]) -> Iterator[Scrape]:
    server = next((server for server, _, _ in samples if server), None)
    by_name: dict[str, list[Any]] = {}
    for _, name, sample in samples:
        by_name.setdefault(name, []).append(sample)
    values: dict[str, float] = {}
    for ours, theirs in _NAMES.items():
        found = _first_ranks(next((by_name[name] for name in theirs if name in by_name), []))
        found = [its for its in found if its.labels.get("priority") == ""] or found  # The total.
        if not all(0 <= sample.value < 1e18 for sample in found):
            continue  # A sum without its NaN would pass for a restart.
        for sample in found:
            if (key := _key(ours, sample.labels)) is not None:
                so_far, value = values.get(key, 0.0), float(sample.value)
                values[key] = max(so_far, value) if ours in _HIGHEST else so_far + value
    if server:
        stamps = (float(sample.timestamp) for _, _, sample in samples if sample.timestamp)
        models = (sample.labels.get("model_name") for _, _, sample in samples)
        yield Scrape(SERVERS[server], values, next(stamps, None), next(filter(None, models), None))


def _first_ranks(samples: list[Any]) -> list[Any]:
    """The ranks of one SGLang replica may each report all of its requests."""

    def rank(sample: Any) -> list[str]:
        return [sample.labels.get(name, "").zfill(9) for name in ("tp_rank", "pp_rank")]

    first = {its.labels.get("dp_rank"): rank(its) for its in sorted(samples, key=rank)[::-1]}
    return [sample for sample in samples if rank(sample) == first[sample.labels.get("dp_rank")]]


def _key(name: str, labels: dict[str, str]) -> str | None:
    if not name.endswith(".bucket"):
        return name
    try:
        bound = float(labels.get("le", ""))
    except ValueError:
        return None
    return f"{name.removesuffix('bucket')}le.{bound}" if 0 <= bound < math.inf else None
