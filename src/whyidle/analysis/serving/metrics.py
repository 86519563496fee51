"""A server's figures over the time in which it was scraped, or since its start."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean, median

from whyidle.analysis.confidence import STRETCHES
from whyidle.analysis.serving.counters import (
    Amounts,
    Interval,
    added_up,
    counters_of,
    intervals_of,
    latency_of,
    mean_of,
)
from whyidle.model.serving import Scrape, blank_serving
from whyidle.model.summary import Level, Serving

FULL_CACHE_SHARE = 0.9
EXACT_LEVELS, FEWEST_INTERVALS = 8, 3
# The least concurrency that gets this share of the best throughput is the knee.
KNEE_SHARE = 0.9
LONGEST_UNSEEN_S, FEWEST_ENDINGS = 5, 10


@dataclass(frozen=True)
class Load:
    """Of the scrapes that found a request in the server."""

    alone_share: float
    waiting_mean: float
    full_cache_share: float
    restarts: int
    stalled_s: float
    is_streamed: bool


@dataclass(frozen=True)
class Scraped:
    serving: Serving
    load: Load
    token_ms: list[float]  # Over stretches of the busy time.


def _in_flight(gauges: Amounts) -> float:
    return gauges.get("running", 0) + gauges.get("waiting", 0)


def _is_busy(interval: Interval) -> bool:
    has_tokens = interval.grown.get("generated_tokens")
    return bool(_in_flight(interval.before) or _in_flight(interval.after) or has_tokens)


def measure_scrapes(scrapes: list[Scrape]) -> Scraped:
    intervals = intervals_of(scrapes)
    amounts = added_up(intervals) if intervals else counters_of(scrapes[0])
    timed = [its for its in intervals if its.time_s and not its.has_restarted]
    working = list(filter(_is_busy, timed))
    busy = [scrape.values for scrape in scrapes if _in_flight(scrape.values)]
    caches = [scrape.values["kv_cache"] for scrape in scrapes if "kv_cache" in scrape.values]
    requests, generated = amounts.get("e2e.count"), amounts.get("generated_tokens")

    serving = blank_serving(scrapes[-1].server)
    serving["model"] = scrapes[-1].model
    serving["requests"] = None if requests is None else round(requests)
    serving["generated_tokens"] = None if generated is None else round(generated)
    serving["duration_s"] = _time_s(intervals) or None
    serving["queue_ms"] = latency_of(amounts, "queue")
    serving["ttft_ms"], serving["e2e_ms"] = latency_of(amounts, "ttft"), latency_of(amounts, "e2e")
    serving["decode_tokens_per_s"] = _decode_rate(amounts, scrapes[-1].server)
    serving["output_tokens_per_s"] = _output_rate(working)
    serving["kv_cache_pct"] = 100 * max(caches) if caches else None
    serving["preemptions"] = _preemptions(amounts, scrapes)
    serving["prompt_length"] = _length(amounts, "prompt", "prompt_tokens")
    serving["output_length"] = _length(amounts, "output", "generated_tokens")
    serving["batch_size"] = _batch_size(amounts) or _mean_of("running", busy)
    serving["concurrency"] = fmean(map(_in_flight, busy)) if busy else None
    serving["idle_share"] = 1 - _time_s(working) / _time_s(timed) if timed else None
    serving["phases_s"] = _phases_s(amounts, timed)
    serving["by_concurrency"] = _levels(working)
    queued = [gauges.get("running", 0) for gauges in busy if gauges.get("waiting")]
    limits = [knee_of(serving["by_concurrency"]), round(median(queued)) if queued else None]
    serving["admission_limit"] = min(filter(None, limits), default=None)
    load = Load(
        alone_share=fmean([_in_flight(gauges) <= 1 for gauges in busy] or [0]),
        waiting_mean=_mean_of("waiting", busy) or 0,
        full_cache_share=fmean([its.get("kv_cache", 0) >= FULL_CACHE_SHARE for its in busy] or [0]),
        stalled_s=_stalled_s(intervals),
        is_streamed=is_streamed(amounts),
        restarts=sum(interval.has_restarted for interval in intervals),
    )
    size = max(math.ceil(len(working) / STRETCHES), 1)
    rates = (_throughput(working[at : at + size], _as_made) for at in range(0, len(working), size))
    return Scraped(serving, load, [1000 / rate for rate in rates if rate])


def _mean_of(gauge: str, readings: list[Amounts]) -> float | None:
    known = [gauges[gauge] for gauges in readings if gauge in gauges]
    return fmean(known) if known else None


def _time_s(intervals: list[Interval]) -> float:
    return sum(interval.time_s or 0 for interval in intervals)


def _as_counted(grown: Amounts) -> float:
    return grown.get("generated_tokens", 0)


def _as_made(grown: Amounts) -> float:
    """SGLang and llama.cpp count a request's tokens only when it ends."""
    if "sequences" in grown:
        return grown["sequences"]
    if "between_tokens.count" in grown and "decode.count" not in grown:
        return grown["between_tokens.count"] + grown.get("ttft.count", 0)
    return _as_counted(grown)


def _throughput(intervals: list[Interval], tokens: Callable[[Amounts], float]) -> float | None:
    total = sum(tokens(interval.grown) for interval in intervals)
    return total / _time_s(intervals) if total > 0 else None


def _output_rate(working: list[Interval]) -> float | None:
    ends = [(_in_flight(its.before) or _in_flight(its.after), its.time_s or 0) for its in working]
    if any(not in_flight and time_s > LONGEST_UNSEEN_S for in_flight, time_s in ends):
        return None  # How much of that time was busy is unknown.
    endings = sum(bool(_as_counted(interval.grown)) for interval in working)
    is_whole = endings >= FEWEST_ENDINGS or not (working and _in_flight(working[0].before))
    return _throughput(working, _as_counted if is_whole else _as_made)


def _stalled_s(intervals: list[Interval]) -> float:
    """How long, up to the last scrape, requests have run and no counter has moved."""
    still = takewhile(lambda its: not any(its.grown.values()), reversed(intervals))
    return _time_s(
        list(takewhile(lambda its: its.before.get("running") and its.after.get("running"), still))
    )


def _decode_rate(amounts: Amounts, server: str) -> float | None:
    """Of one request."""
    tokens, time_s = amounts.get("generated_tokens", 0), amounts.get("decode_s")
    if time_s is None:
        time_s = amounts.get("between_tokens.sum")
        # vLLM times each output, which speculation may fill with several tokens.
        tokens -= amounts.get("ttft.count", 0)
        if server != "vLLM" or tokens <= 0:
            tokens = amounts.get("between_tokens.count", 0)
    return tokens / time_s if tokens and time_s else None


def _preemptions(amounts: Amounts, scrapes: list[Scrape]) -> int | None:
    if "preemptions" in amounts:
        return round(amounts["preemptions"])
    retracted = [scrape.values["retracted"] for scrape in scrapes if "retracted" in scrape.values]
    return round(max(retracted)) if retracted else None  # A gauge, so this is the least.


def _length(amounts: Amounts, histogram: str, counter: str) -> float | None:
    requests, tokens = amounts.get("e2e.count"), amounts.get(counter)
    return mean_of(amounts, histogram) or (tokens / requests if tokens and requests else None)


def _batch_size(amounts: Amounts) -> float | None:
    outputs = amounts.get("between_tokens.count", 0) + amounts.get("ttft.count", 0)
    sequences, iterations = amounts.get("sequences") or outputs, amounts.get("iterations")
    return max(sequences / iterations, 1) if sequences and iterations else None


def _phases_s(amounts: Amounts, timed: list[Interval]) -> dict[str, float]:
    """Summed over requests."""
    names = ("e2e", "ttft", "queue", "prefill", "decode")
    e2e, ttft, queue, prefill, decode = (mean_of(amounts, name) for name in names)
    if e2e is None:
        phases_s = {name: amounts.get(f"{name}_s") for name in ("prefill", "decode")}
        if timed and any(phases_s.values()):
            phases_s["queue"] = sum(
                (its.before.get("waiting", 0) + its.after.get("waiting", 0)) / 2 * (its.time_s or 0)
                for its in timed
            )
        return {name: time_s for name, time_s in phases_s.items() if time_s is not None}
    means_s = {} if queue is None else {"queue": queue}
    served = max(e2e - (queue or 0), 0)
    if queue is not None and prefill is not None and decode is not None:
        # These are all timed as a request ends. Its first token is timed earlier.
        means_s |= {"tokenizing": max(served - prefill - decode, 0), "prefill": prefill}
        means_s["decode"] = decode
    elif ttft is None or not is_streamed(amounts):
        means_s["other"] = served
    else:
        means_s["first_token" if queue is None else "prefill"] = max(ttft - (queue or 0), 0)
        means_s["decode"] = max(e2e - ttft, 0)
    return {name: time_s * amounts["e2e.count"] for name, time_s in means_s.items()}


def is_streamed(amounts: Amounts) -> bool:
    """Unless it streams, SGLang first sees an answer when much of it has been decoded."""
    later_tokens = amounts.get("generated_tokens", 0) - amounts.get("ttft.count", 0)
    has_counted = amounts.get("between_tokens.count", 0) >= later_tokens / 2
    return has_counted or "decode.count" in amounts or "ttft.count" not in amounts


def _level_of(in_flight: float) -> int:
    return round(in_flight) if in_flight <= EXACT_LEVELS else int(2 ** round(math.log2(in_flight)))


def _levels(working: list[Interval]) -> list[Level]:
    """A client that has just been answered has yet to ask again, so the higher end counts."""
    by_level: dict[int, list[tuple[float, Interval]]] = {}
    for interval in working:
        low, high = sorted(map(_in_flight, (interval.before, interval.after)))
        if low > high / 2:
            by_level.setdefault(_level_of(high), []).append((high, interval))
    levels = []
    for _, pairs in sorted(by_level.items()):
        intervals, concurrency = [its for _, its in pairs], fmean(high for high, _ in pairs)
        if len(intervals) >= FEWEST_INTERVALS and (rate := _throughput(intervals, _as_made)):
            e2e_s = mean_of(added_up(intervals), "e2e")
            levels.append(level(concurrency, rate, e2e_s and 1000 * e2e_s))
    return levels


def level(concurrency: float, tokens_per_s: float, e2e_ms: float | None) -> Level:
    """By Little's law, a client waits concurrency / throughput for each token, queue included."""
    token_ms = 1000 * concurrency / tokens_per_s
    return Level(
        concurrency=concurrency, tokens_per_s=tokens_per_s, token_ms=token_ms, e2e_ms=e2e_ms
    )


def knee_of(levels: list[Level]) -> int | None:
    """None while throughput still grows."""
    best = max((each["tokens_per_s"] for each in levels), default=0)
    knee = next((each for each in levels if each["tokens_per_s"] >= KNEE_SHARE * best), None)
    is_passed = knee and levels[-1]["concurrency"] >= 1.5 * knee["concurrency"]
    return max(round(knee["concurrency"]), 1) if knee and is_passed else None
