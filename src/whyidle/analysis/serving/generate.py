"""Times each call of generate() in a process, with the tokenizing before and after it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from whyidle.analysis.steps.device_clock import device_times
from whyidle.journal import marks
from whyidle.model.process import Process
from whyidle.model.serving import blank_serving
from whyidle.model.summary import Latency, Serving
from whyidle.model.timeline import Timeline


@dataclass(slots=True)
class Request:
    """One call of generate(), with the tokenizing before and after it."""

    began_us: float
    encoding_us: float
    line: int
    first_token_us: float = 0
    ended_us: float = 0
    detokenizing_us: float = 0
    prompt_length: int | None = None
    output_length: int = 0
    sequences: int = 0

    @property
    def tokenizing_us(self) -> float:
        return self.encoding_us + self.detokenizing_us

    @property
    def e2e_us(self) -> float:
        return self.ended_us - self.began_us + self.tokenizing_us

    @property
    def tokens(self) -> int:
        return self.sequences * self.output_length


@dataclass(frozen=True)
class Generation:
    """The figures of a process's calls of generate(), and the lines that made them."""

    serving: Serving
    token_ms: list[float]  # For each timed request.
    where: str | None
    tokenizer_where: str | None


def _requests(timeline: Timeline, by_line_us: Counter[int]) -> Iterator[Request]:
    if timeline.excerpt and timeline.excerpt.moments:
        timeline = timeline.excerpt.moments
    at = np.flatnonzero(timeline.about(marks.INSTANT) & (timeline.key > 0))
    clock_us = timeline.host_us.astype(float)
    if len(at) and timeline.device_marks is not None:
        clock_us = device_times(timeline, timeline.device_marks).reached_us
    moments = zip(
        *(column[at].tolist() for column in (timeline.key, timeline.size, clock_us)), strict=True
    )
    request = last = tokenizing = None
    encoding_us = 0.0
    for moment, size, now_us in moments:
        if moment in (marks.ENCODING, marks.DECODING):
            tokenizing = moment, size, now_us
        elif moment == marks.TOKENIZED and tokenizing:
            kind, line, began_us = tokenizing
            time_us = now_us - began_us
            by_line_us[line] += round(time_us)
            if kind == marks.ENCODING:
                encoding_us += time_us
            elif last:
                last.detokenizing_us += time_us
        elif moment == marks.GENERATING:
            request = Request(now_us, encoding_us, size)
            encoding_us = 0.0
        elif request is None:
            continue
        elif moment == marks.PROMPT:
            request.prompt_length = size
        elif moment == marks.FIRST_TOKEN:
            request.first_token_us = now_us
        elif moment == marks.SEQUENCES:
            request.sequences = size
        elif moment == marks.GENERATED:
            request.ended_us = now_us
            request.output_length = size
            last = request
            request = None
            yield last


def covered_us(intervals: Iterable[tuple[float, float]]) -> float:
    total_us = 0.0
    reached_us = -np.inf
    for began_us, ended_us in sorted(intervals):
        total_us += max(ended_us - max(began_us, reached_us), 0)
        reached_us = max(reached_us, ended_us)
    return float(total_us)


def _latency(times_us: list[float]) -> Latency:
    median, p95, p99 = (float(us) / 1000 for us in np.percentile(times_us, (50, 95, 99)))
    return Latency(mean=fmean(times_us) / 1000, median=median, p95=p95, p99=p99, bounds=None)


def measure_generation(process: Process, idle_share: float | None) -> Generation | None:
    """Time the requests. `idle_share` is of the time between them; unknown, all of it is idle."""
    by_line_us: Counter[int] = Counter()
    everything = [
        request for timeline in process.timelines for request in _requests(timeline, by_line_us)
    ]
    if not everything:
        return None
    everything.sort(key=lambda request: request.began_us)
    timed = [
        request
        for request in everything[1:]
        if not any(request.began_us <= at <= request.ended_us for at, _ in process.compiles_us)
    ] or everything[-1:]
    spans = [(r.began_us - r.encoding_us, r.ended_us + r.detokenizing_us) for r in timed]
    busy_us = covered_us(spans)
    first_us = min(spans)[0]
    duration_us = max(end_us for _, end_us in spans) - first_us
    all_us = covered_us((r.began_us, r.ended_us) for r in everything if r.began_us >= first_us)
    gaps_us = max(duration_us - all_us - sum(r.tokenizing_us for r in timed), 0)
    idle_us = gaps_us
    if idle_share is not None:
        idle_us *= idle_share
    decode_us = sum(request.ended_us - request.first_token_us for request in timed)
    decoded = sum(request.tokens - request.sequences for request in timed)
    prompts = [r.prompt_length for r in timed if r.prompt_length is not None]

    serving = blank_serving("generate()")
    serving["requests"] = len(everything)
    serving["warmup_requests"] = len(everything) - len(timed)
    serving["duration_s"] = duration_us / 1e6
    serving["ttft_ms"] = _latency([r.first_token_us - r.began_us + r.encoding_us for r in timed])
    serving["e2e_ms"] = _latency([request.e2e_us for request in timed])
    serving["generated_tokens"] = sum(request.tokens for request in everything)
    if decoded and decode_us:
        serving["decode_tokens_per_s"] = 1e6 * decoded / decode_us
    working_us = busy_us + gaps_us - idle_us
    serving["output_tokens_per_s"] = 1e6 * sum(r.tokens for r in timed) / max(working_us, 1)
    if prompts:
        serving["prompt_length"] = fmean(prompts)
    serving["output_length"] = fmean(request.output_length for request in timed)
    serving["batch_size"] = fmean(request.sequences for request in timed)
    serving["concurrency"] = sum(r.sequences * r.e2e_us for r in timed) / max(busy_us, 1)
    serving["idle_share"] = idle_us / max(duration_us, 1)
    serving["phases_s"] = {
        "tokenizing": sum(request.tokenizing_us for request in timed) / 1e6,
        "prefill": sum(request.first_token_us - request.began_us for request in timed) / 1e6,
        "decode": decode_us / 1e6,
        "other": (gaps_us - idle_us) / 1e6,
    }
    serving["setup_s"] = _setup_s(
        process, [r for r in everything if r.began_us < timed[0].began_us]
    )
    line = Counter(request.line for request in timed).most_common(1)[0][0]
    return Generation(
        serving,
        [request.e2e_us / 1000 / max(request.tokens, 1) for request in timed],
        process.lines.get(line),
        process.lines.get(max(by_line_us, key=by_line_us.__getitem__, default=0)),
    )


def _setup_s(process: Process, warmup: list[Request]) -> dict[str, float]:
    """Return each part of the set-up, less the parts before it, which may lie within it."""
    parts: dict[str, Iterable[tuple[float, float]]] = {
        "download": process.setups_us.get("download", []),
        "load": process.setups_us.get("load", []),
        "compile": process.compiles_us,
        "warmup": [(request.began_us, request.ended_us) for request in warmup],
    }
    setup_s = {}
    so_far: list[tuple[float, float]] = []
    for name, intervals in parts.items():
        before_us = covered_us(so_far)
        so_far += intervals
        time_us = covered_us(so_far) - before_us
        if time_us:
            setup_s[name] = time_us / 1e6
    return setup_s
