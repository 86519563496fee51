"""A comparison, for a terminal and for a pull request."""

from __future__ import annotations

from collections.abc import Callable

from whyidle.model.comparison import Comparison
from whyidle.model.summary import PHASES
from whyidle.render.markdown import escaped
from whyidle.render.style import Style, paragraph, title
from whyidle.units import count, milliseconds, money, number, size

SEVERITIES = {"REGRESSION": "critical", "INCONCLUSIVE": "warning"}
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "step_mean_ms": ("step, mean", milliseconds),
    **{f"{phase}_ms": (f"  {phase}", milliseconds) for phase in PHASES},
    "step_median_ms": ("step, median", milliseconds),
    "step_p99_ms": ("step, p99", milliseconds),
    "queue_mean_ms": ("queue, mean", milliseconds),
    "ttft_median_ms": ("first token", milliseconds),
    "ttft_p99_ms": ("  p99", milliseconds),
    "e2e_median_ms": ("end to end", milliseconds),
    "e2e_p99_ms": ("  p99", milliseconds),
    "prompt_length": ("prompt tokens", number),
    "output_length": ("answer tokens", number),
    "concurrency": ("concurrency", number),
    "kv_cache_pct": ("KV cache, peak", lambda pct: f"{pct:.0f}%"),
    "decode_tokens_per_s": ("decode tokens/s", number),
    "samples_per_s": ("samples/s", number),
    "tokens_per_s": ("tokens/s", number),
    "gpu_util_pct": ("GPU busy", lambda pct: f"{pct:.0f}%"),
    "gpu_memory_bytes": ("GPU memory", size),
    "ram_bytes": ("machine's RAM", size),
    "cost": ("cost", money),
    "cost_per_million_samples": ("  1M samples", money),
    "cost_per_million_tokens": ("  1M tokens", money),
}
_STEP_ROWS = list(_ROWS).index("queue_mean_ms")


def headline_of(found: Comparison) -> str:
    speedup, interval = found["speedup"], found["speedup_interval"]
    if speedup is None:
        return "the speeds cannot be compared."
    text = f"{speedup:.2f}x the speed for each {found['per']}"
    text += f" (95%: {interval[0]:.2f}x to {interval[1]:.2f}x)." if interval else "."
    if found["scaling_efficiency"]:
        text += f" Scaling efficiency is {found['scaling_efficiency']:.0%}."
    return text + (" The loss curves agree." if found["losses_agree"] else "")


def table_of(found: Comparison) -> list[tuple[str, str, str]]:
    before, after = found["before"], found["after"]
    rows = [
        ("", f"before, {count(before['runs'], 'run')}", f"after, {count(after['runs'], 'run')}"),
        ("verdict", title(before["verdict"]), title(after["verdict"])),
    ]
    serves = before["figures"]["ttft_median_ms"] and after["figures"]["ttft_median_ms"]
    for name, (label, show) in list(_ROWS.items())[_STEP_ROWS if serves else 0 :]:
        first, second = before["figures"][name], after["figures"][name]
        if first is not None or second is not None:
            rows.append((label, *("-" if x is None else show(x) for x in (first, second))))  # type: ignore[arg-type]
    return rows


def notes_of(found: Comparison) -> list[tuple[str, str]]:
    notes = [
        ("Changed", f"{each['name']}: {each['before'] or 'unset'} -> {each['after'] or 'unset'}")
        for each in found["changes"]
    ]
    notes += [("Warning", warning) for warning in found["warnings"]]
    if gate := found["gate"]:
        notes.append(
            ("Gate", f"{gate['result']}, at a limit of {gate['limit_pct']:g}%. {gate['why']}")
        )
    return notes


def render_comparison(found: Comparison, style: Style) -> str:
    verdict = found["verdict"]
    first, *rest = paragraph("", f"{verdict}: {headline_of(found)}")
    lines = [first.replace(verdict, style.paint(verdict, SEVERITIES.get(verdict, "info")), 1)]
    lines += [*rest, "", *(f"{a:<16}{b:>22}{c:>22}" for a, b, c in table_of(found)), ""]
    lines += [line for label, text in notes_of(found) for line in paragraph(f"{label}: ", text)]
    return "\n".join(lines).rstrip() + "\n"


def render_comparison_as_markdown(found: Comparison) -> str:
    head, *rows = (" | ".join(map(escaped, map(str.strip, row))) for row in table_of(found))
    lines = [f"**{found['verdict']}**: {headline_of(found)}", "", f"| {head} |", "|---|--:|--:|"]
    lines += [*(f"| {row} |" for row in rows), ""]
    lines += [f"- **{label}:** {escaped(text)}" for label, text in notes_of(found)]
    return "\n".join(lines).rstrip() + "\n"
