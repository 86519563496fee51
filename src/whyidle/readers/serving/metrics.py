"""Reads the Prometheus metrics of vLLM, SGLang and llama.cpp, under one set of names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from whyidle.model.serving import Scrape, is_a_measurement

METRIC = re.compile(r"^[ \t]*(vllm|sglang|llamacpp)[:_](\w+)(?=[{ \t])", re.MULTILINE)
SERVERS = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}
# The parser's time grows with the square of a line's length. Real lines have under 300.
LONGEST_SERIES_CHARS = 4096
MOST_PAGES = 100_000
MOST_SERIES = 100_000  # On one page, of the metrics that are read.

_STARTED = "process_start_time_seconds"
_CPU = "process_cpu_seconds_total"
# Our name for each metric, and the servers' names. Where a server has several, the first counts.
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
    "unstreamed": ("time_to_first_token_seconds_count",),
    "busy_slots": ("n_busy_slots_per_decode",),
    "prefill_s": ("prompt_seconds_total",),
    "decode_s": ("tokens_predicted_seconds_total",),
    "started_unix_s": (_STARTED,),
    "cpu_s": (_CPU,),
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
_WITH_BUCKETS = ("queue", "ttft", "e2e", "prefill")
_NAMES |= {
    f"{ours}.{part}": tuple(f"{name}_{part}" for name in theirs)
    for ours, theirs in _HISTOGRAMS.items()
    for part in ("sum", "count", "bucket")
    if part != "bucket" or ours in _WITH_BUCKETS
}
_WANTED = {name for names in _NAMES.values() for name in names}
# Of these, the highest among a server's engines counts. The rest are added up.
_MAX_OVER_ENGINES = ("kv_cache", "started_unix_s", "busy_slots")
# SGLang gives these in all under priority="", and again for each priority. In its counters and
# histograms, priority="" has only the requests that came with none.
_REPEATED_BY_PRIORITY = ("running", "waiting")
# The ranks of one SGLang replica, each of which may report all of its requests.
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


class TooManyMetricsError(Exception):
    """There are more pages, or more series on one, than are read."""


class _Line(NamedTuple):
    """One parsed line of a metrics page."""

    server: str | None  # The metric's prefix. The process's own metrics have none.
    name: str
    sample: Any  # prometheus_client's Sample.


class _Pages:
    """Reduces each page to a scrape as it ends, which is where a TYPE line or a series repeats."""

    def __init__(self) -> None:
        self.scrapes: list[Scrape] = []
        self._lines: dict[object, _Line | None] = {}
        self._count = 0

    def add(self, key: object, line: _Line | None) -> None:
        if key in self._lines:
            self.end_page()
        self._lines[key] = line
        if len(self._lines) > MOST_SERIES:
            raise TooManyMetricsError(
                f"over the limit of {MOST_SERIES:,} series on a page of metrics"
            )

    def end_page(self) -> None:
        self._count += 1
        if self._count > MOST_PAGES:
            raise TooManyMetricsError(f"over the limit of {MOST_PAGES:,} pages of metrics")
        scrape = _scrape_of(list(filter(None, self._lines.values())))
        if scrape:
            self.scrapes.append(scrape)
        self._lines = {}


def read_scrapes(lines: Iterable[str]) -> tuple[list[Scrape], int]:
    """Return the scrapes in one or more metrics pages, and the number of garbled lines."""
    from prometheus_client.parser import text_string_to_metric_families

    pages = _Pages()
    garbled_count = 0
    for line in lines:
        if line.startswith("# TYPE "):
            pages.add(line, None)
        metric = METRIC.match(line)
        if metric and metric[2] in _WANTED:
            server, name = metric.groups()
        elif line.partition(" ")[0] in (_STARTED, _CPU):
            server = None
            name = line.partition(" ")[0]
        else:
            continue
        if len(line) > LONGEST_SERIES_CHARS:
            garbled_count += 1
            continue
        try:
            (family,) = text_string_to_metric_families(line.strip())
            (sample,) = family.samples
        except (ValueError, IndexError, OverflowError):
            garbled_count += 1
            continue
        pages.add((name, *sorted(sample.labels.items())), _Line(server, name, sample))
    pages.end_page()
    return pages.scrapes, garbled_count


def _scrape_of(page: list[_Line]) -> Scrape | None:
    server = next((line.server for line in page if line.server), None)
    if server is None:
        return None
    times_unix_s = (float(line.sample.timestamp) for line in page if line.sample.timestamp)
    models = filter(None, (line.sample.labels.get("model_name") for line in page))
    return Scrape(SERVERS[server], _values_of(page), next(times_unix_s, None), next(models, None))


def _values_of(page: list[_Line]) -> dict[str, float]:
    """Return each metric under our name for it, combined over the server's engines."""
    by_name: dict[str, list[Any]] = {}
    for line in page:
        by_name.setdefault(line.name, []).append(line.sample)
    values: dict[str, float] = {}
    for ours, theirs in _NAMES.items():
        if by_name.keys().isdisjoint(theirs):
            continue
        samples = next(by_name[name] for name in theirs if name in by_name)
        samples = _first_rank_of_each_replica(samples)
        if ours in _REPEATED_BY_PRIORITY:
            # Prometheus drops an empty label, so a total that went through it has none.
            samples = [each for each in samples if not each.labels.get("priority")] or samples
        if ours == "unstreamed":
            samples = [each for each in samples if each.labels.get("is_streaming") == "false"]
        if not all(is_a_measurement(sample.value) for sample in samples):
            continue  # A sum that left out a NaN would drop, which looks like a restart.
        for sample in samples:
            key = _value_key(ours, sample.labels)
            if key is None:
                continue
            if ours in _MAX_OVER_ENGINES:
                values[key] = max(values.get(key, 0.0), float(sample.value))
            else:
                values[key] = values.get(key, 0.0) + float(sample.value)
    return values


def _first_rank_of_each_replica(samples: list[Any]) -> list[Any]:
    """Return one sample of each set that differs only in the rank that reported it."""

    def rank(sample: Any) -> list[str]:
        return [sample.labels.get(name, "").zfill(9) for name in _RANK_LABELS]

    first: dict[frozenset[tuple[str, str]], Any] = {}
    for sample in sorted(samples, key=rank):
        others = frozenset(pair for pair in sample.labels.items() if pair[0] not in _RANK_LABELS)
        first.setdefault(others, sample)
    return list(first.values())


def _value_key(name: str, labels: dict[str, str]) -> str | None:
    """Return the name, or for a histogram's bucket one with its bound, such as "ttft.le.0.5"."""
    if not name.endswith(".bucket"):
        return name
    try:
        bound = float(labels.get("le", ""))
    except ValueError:
        return None
    if not 0 <= bound < math.inf:
        return None
    return f"{name.removesuffix('bucket')}le.{bound}"
