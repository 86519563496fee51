"""The lines of the text report that are about inference."""

from __future__ import annotations

from typing import cast

from whyidle.model.summary import Latency, Serving
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds, number

SHOWN_LEVELS = 6
_STATISTICS = ("mean", "median", "p95", "p99")
_PHASES = ("queue", "tokenizing", "first_token", "prefill", "decode", "other")


def serving_lines(serving: Serving, style: Style) -> list[str]:
    lines = paragraph("", ", ".join(counts_of(serving))) + paragraph(
        "", ", ".join(sizes_of(serving))
    )
    if rows := latency_rows(serving):
        title = "ms, by bucket" if serving["e2e_ms"]["bounds"] else "Latency in ms"
        rows = [(title, *_STATISTICS), *((f"  {name}", *cells) for name, *cells in rows)]
        lines += ["{:<14}{:>9}{:>19}{:>19}{:>19}".format(*row) for row in rows]
    phases_s = serving["phases_s"]
    timed = (serving["requests"] or 0) - (serving["warmup_requests"] or 0)
    for name in (name for name in _PHASES if name in phases_s):
        share = phases_s[name] / (sum(phases_s.values()) or 1)
        time = milliseconds(1000 * phases_s[name] / timed) if timed else duration(phases_s[name])
        lines.append(style.phase_row(name.replace("_", " "), time, share))
    return lines + _curve(serving)


def counts_of(serving: Serving) -> list[str]:
    requests, warmup, tokens = (
        serving["requests"],
        serving["warmup_requests"],
        serving["generated_tokens"],
    )
    facts = [] if requests is None else [count(requests, "request")]
    facts = [f"{fact} ({warmup:,} warm-up)" for fact in facts] if warmup is not None else facts
    facts += [] if tokens is None else [count(tokens, "token")]
    facts += [f"decode {number(x)} tokens/s"] if (x := serving["decode_tokens_per_s"]) else []
    facts += [f"{number(x)} tokens/s in all"] if (x := serving["output_tokens_per_s"]) else []
    return facts


def sizes_of(serving: Serving) -> list[str]:
    means = {
        "prompt": serving["prompt_length"],
        "answer": serving["output_length"],
        "batch": serving["batch_size"],
        "in flight": serving["concurrency"] if serving["setup_s"] is None else None,
    }
    facts = [f"{name} {number(mean).removesuffix('.0')}" for name, mean in means.items() if mean]
    facts = [f"Mean {facts[0]}", *facts[1:]] if facts else []
    return facts + ([f"KV cache up to {pct:.0f}%"] if (pct := serving["kv_cache_pct"]) else [])


def latency_rows(serving: Serving) -> list[tuple[str, ...]]:
    latencies = {
        "queue": serving["queue_ms"],
        "first token": serving["ttft_ms"],
        "end to end": serving["e2e_ms"],
    }
    return [(name, *_cells(its)) for name, its in latencies.items() if any(its.values())]


def _cells(latency: Latency) -> list[str]:
    values, cells = cast(dict[str, float | None], latency), []
    for name in _STATISTICS:
        text = "-" if (value := values[name]) is None else number(value)
        if bounds := (latency["bounds"] or {}).get(name):
            low, high = number(bounds[0] or 0), bounds[-1]
            text = f"over {low}" if high is None else f"{low if bounds[0] else 0}-{number(high)}"
        cells.append(text)
    return cells


def _curve(serving: Serving) -> list[str]:
    levels = serving["by_concurrency"]
    if len(levels) < 2:
        return []
    if len(levels) > SHOWN_LEVELS:
        levels = [
            levels[round(i * (len(levels) - 1) / (SHOWN_LEVELS - 1))] for i in range(SHOWN_LEVELS)
        ]
    rows = {
        "Concurrency": [f"{each['concurrency']:.0f}" for each in levels],
        "  ms a token": [number(each["token_ms"]) for each in levels],
        "  tokens/s": [number(each["tokens_per_s"]) for each in levels],
    }
    return [f"{name:<13}" + "".join(f"{x:>10}" for x in cells) for name, cells in rows.items()]


def setup_text(setup_s: dict[str, float]) -> str:
    return ", ".join(f"{n.replace('warmup', 'warm-up')} {duration(s)}" for n, s in setup_s.items())
