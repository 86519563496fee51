"""The lines and table rows of a report that are about inference."""

from __future__ import annotations

from typing import cast

from whyidle.model.summary import Latency, Serving
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds, number

SHOWN_LEVELS = 6
STATISTICS = ("mean", "median", "p95", "p99")
_PHASES = ("queue", "tokenizing", "first_token", "prefill", "decode", "other")


def serving_lines(serving: Serving, style: Style) -> list[str]:
    return [
        *paragraph("", counts_text(serving)),
        *paragraph("", sizes_text(serving)),
        *_latency_lines(serving),
        *_phase_lines(serving, style),
        *_concurrency_lines(serving),
    ]


def counts_text(serving: Serving) -> str:
    facts = []
    if serving["requests"] is not None:
        requests = count(serving["requests"], "request")
        if serving["warmup_requests"] is not None:
            requests += f" ({serving['warmup_requests']:,} warm-up)"
        facts.append(requests)
    if serving["generated_tokens"] is not None:
        facts.append(count(serving["generated_tokens"], "token"))
    if serving["decode_tokens_per_s"]:
        facts.append(f"decode {number(serving['decode_tokens_per_s'])} tokens/s")
    if serving["output_tokens_per_s"]:
        facts.append(f"{number(serving['output_tokens_per_s'])} tokens/s in all")
    return ", ".join(facts)


def sizes_text(serving: Serving) -> str:
    means = {
        "prompt": serving["prompt_length"],
        "answer": serving["output_length"],
        "batch": serving["batch_size"],
    }
    if serving["setup_s"] is None:  # Only generate() in the job's own process has set-up times.
        means["in flight"] = serving["concurrency"]
    facts = [f"{name} {number(mean).removesuffix('.0')}" for name, mean in means.items() if mean]
    if facts:
        facts[0] = f"Mean {facts[0]}"
    if serving["kv_cache_pct"]:
        facts.append(f"KV cache up to {serving['kv_cache_pct']:.0f}%")
    return ", ".join(facts)


def setup_text(serving: Serving) -> str:
    return ", ".join(
        f"{stage.replace('warmup', 'warm-up')} {duration(time_s)}"
        for stage, time_s in (serving["setup_s"] or {}).items()
    )


def latency_rows(serving: Serving) -> list[tuple[str, ...]]:
    """Return a label and a cell for each of `STATISTICS`, for each latency that was measured."""
    return [
        (label, *(_latency_cell(latency, statistic) for statistic in STATISTICS))
        for label, latency in _measured_latencies(serving).items()
    ]


def has_bucket_ranges(serving: Serving) -> bool:
    """Return whether any median is known only as the two ends of a histogram's bucket."""
    buckets = (_bucket(latency, "median") for latency in _measured_latencies(serving).values())
    return any(bucket and bucket[-1] is not None for bucket in buckets)


def _measured_latencies(serving: Serving) -> dict[str, Latency]:
    latencies = {
        "queue": serving["queue_ms"],
        "first token": serving["ttft_ms"],
        "end to end": serving["e2e_ms"],
    }
    return {label: latency for label, latency in latencies.items() if any(latency.values())}


def _bucket(latency: Latency, statistic: str) -> list[float | None] | None:
    return (latency["bounds"] or {}).get(statistic)


def _latency_cell(latency: Latency, statistic: str) -> str:
    bucket = _bucket(latency, statistic)
    if bucket:
        return _bucket_text(bucket[0] or 0, bucket[-1])
    time_ms = cast(dict[str, float | None], latency)[statistic]
    if time_ms is None:
        return "-"
    return number(time_ms)


def _bucket_text(low_ms: float, high_ms: float | None) -> str:
    if high_ms is None:
        return f"over {number(low_ms)}"
    if not low_ms:
        return f"0-{number(high_ms)}"
    return f"{number(low_ms)}-{number(high_ms)}"


def _latency_lines(serving: Serving) -> list[str]:
    rows = [(f"  {label}", *cells) for label, *cells in latency_rows(serving)]
    if not rows:
        return []
    title = "ms, by bucket" if serving["e2e_ms"]["bounds"] else "Latency in ms"
    return ["{:<14}{:>9}{:>19}{:>19}{:>19}".format(*row) for row in [(title, *STATISTICS), *rows]]


def _phase_lines(serving: Serving, style: Style) -> list[str]:
    """Return a bar for each phase, with its mean time in a request, or else its total time."""
    phases_s = serving["phases_s"]
    total_s = sum(phases_s.values()) or 1
    timed_requests = (serving["requests"] or 0) - (serving["warmup_requests"] or 0)
    lines = []
    for phase in _PHASES:
        if phase not in phases_s:
            continue
        if timed_requests:
            time = milliseconds(1000 * phases_s[phase] / timed_requests)
        else:
            time = duration(phases_s[phase])
        lines.append(style.phase_row(phase.replace("_", " "), time, phases_s[phase] / total_s))
    return lines


def _concurrency_lines(serving: Serving) -> list[str]:
    levels = serving["by_concurrency"]
    if len(levels) < 2:
        return []
    if len(levels) > SHOWN_LEVELS:  # Show the two ends, and even steps between them.
        last = len(levels) - 1
        levels = [levels[round(i * last / (SHOWN_LEVELS - 1))] for i in range(SHOWN_LEVELS)]
    rows = {
        "Concurrency": [f"{level['concurrency']:.0f}" for level in levels],
        "  ms a token": [number(level["token_ms"]) for level in levels],
        "  tokens/s": [number(level["tokens_per_s"]) for level in levels],
    }
    return [
        f"{label:<13}" + "".join(f"{cell:>10}" for cell in cells) for label, cells in rows.items()
    ]
