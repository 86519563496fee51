"""Lays out a comparison of runs, for a terminal and for a pull request."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from whyidle.model.comparison import Change, Comparison, ModuleChange, Side
from whyidle.model.summary import PHASES
from whyidle.render.markdown import escape_markdown
from whyidle.render.model import BASIS_WORDS
from whyidle.render.style import Style, kind_title, paragraph
from whyidle.units import (
    count,
    first_few,
    flops_text,
    milliseconds,
    money,
    number,
    percent_text,
    phase_label,
    rate_text,
    size,
)

NAMED_RUNS = 4


class _Figure(NamedTuple):
    """How one of a side's figures is shown."""

    label: str
    format: Callable[[float], str]
    is_indented: bool = False
    is_of_flops: bool = False


class Row(NamedTuple):
    """A row of the table. An indented one details the row above it."""

    label: str
    before: str
    after: str
    is_indented: bool = False


def _percent(pct: float) -> str:
    return f"{pct:.0f}%"


_SEVERITIES = {"REGRESSION": "critical", "INCONCLUSIVE": "warning"}
_STEP_FIGURES = {
    "step_mean_ms": _Figure("step, mean", milliseconds),
    **{
        f"{phase}_ms": _Figure(phase_label(phase), milliseconds, is_indented=True)
        for phase in PHASES
    },
    "step_median_ms": _Figure("step, median", milliseconds),
    "step_p99_ms": _Figure("step, p99", milliseconds),
}
_OTHER_FIGURES = {
    "queue_mean_ms": _Figure("queue, mean", milliseconds),
    "ttft_median_ms": _Figure("first token", milliseconds),
    "ttft_p99_ms": _Figure("p99", milliseconds, is_indented=True),
    "e2e_median_ms": _Figure("end to end", milliseconds),
    "e2e_p99_ms": _Figure("p99", milliseconds, is_indented=True),
    "prompt_length": _Figure("prompt tokens", number),
    "output_length": _Figure("answer tokens", number),
    "concurrency": _Figure("concurrency", number),
    "kv_cache_pct": _Figure("KV cache, peak", _percent),
    "decode_tokens_per_s": _Figure("decode tokens/s", number),
    "samples_per_s": _Figure("samples/s", number),
    "tokens_per_s": _Figure("tokens/s", number),
    "flops_per_step": _Figure("work in a step", flops_text, is_of_flops=True),
    "tflops_per_s": _Figure("model's speed", rate_text, is_of_flops=True),
    "mfu_pct": _Figure("MFU", percent_text, is_of_flops=True),
    "padding_pct": _Figure("padding", _percent),
    "gpu_util_pct": _Figure("GPU busy", _percent),
    "gpu_memory_bytes": _Figure("GPU memory", size),
    "ram_bytes": _Figure("machine's RAM", size),
    "cost": _Figure("cost", money),
    "cost_per_million_samples": _Figure("1M samples", money, is_indented=True),
    "cost_per_million_tokens": _Figure("1M tokens", money, is_indented=True),
}


def comparison_severity(comparison: Comparison) -> str:
    return _SEVERITIES.get(comparison["verdict"], "info")


def comparison_headline(comparison: Comparison) -> str:
    if comparison["speedup"] is None:
        return "the speeds cannot be compared."
    text = f"{comparison['speedup']:.2f}x the speed for each {comparison['per']}"
    interval = comparison["speedup_interval"]
    if interval:
        text += f" (95%: {interval[0]:.2f}x to {interval[1]:.2f}x)"
    text += "."
    if comparison["scaling_efficiency"]:
        text += f" Scaling efficiency is {comparison['scaling_efficiency']:.0%}."
    if comparison["losses_agree"]:
        text += " The loss curves agree."
    return text


def side_names(comparison: Comparison) -> list[tuple[str, str]]:
    """Return a label for each side, and the runs that it stands for."""
    names = {"Before": _side_name(comparison["before"]), "After": _side_name(comparison["after"])}
    return [(label, name) for label, name in names.items() if name]


def _side_name(side: Side) -> str:
    paths = first_few(side["paths"], NAMED_RUNS)
    scripts = first_few(side["scripts"], NAMED_RUNS)
    if paths and scripts:
        return f"{paths} ({scripts})"
    return paths or scripts


def comparison_rows(comparison: Comparison) -> list[Row]:
    """Return the table of figures, with its header first."""
    before = comparison["before"]
    after = comparison["after"]
    rows = [
        Row("", f"before, {count(before['runs'], 'run')}", f"after, {count(after['runs'], 'run')}"),
        Row("verdict", kind_title(before["verdict"]), kind_title(after["verdict"])),
    ]
    both_are_inference = before["figures"]["ttft_median_ms"] and after["figures"]["ttft_median_ms"]
    if both_are_inference:
        figures = _OTHER_FIGURES
    else:
        figures = _STEP_FIGURES | _OTHER_FIGURES
    for name, figure in figures.items():
        if before["figures"][name] is not None or after["figures"][name] is not None:
            old = _cell(before, name, figure)
            new = _cell(after, name, figure)
            rows.append(Row(figure.label, old, new, figure.is_indented))
    return rows


def _cell(side: Side, name: str, figure: _Figure) -> str:
    value = side["figures"][name]
    if value is None:
        return "-"
    if figure.is_of_flops:
        return BASIS_WORDS.get(side["flops_basis"] or "", "") + figure.format(value)
    return figure.format(value)


def _module_text(module: ModuleChange) -> str:
    name = module["name"]
    if module["where"]:
        name += f" ({module['where']})"
    before = milliseconds(module["before_ms"] or 0)
    after = milliseconds(module["after_ms"] or 0)
    if module["before_ms"] is None:
        text = f"{name} was added, and takes {after} a step"
    elif module["after_ms"] is None:
        text = f"{name} was removed, and took {before} a step"
    else:
        text = f"{name} went from {before} to {after} a step"
    if 0 < module["share"] < 1:
        text += f": {module['share']:.0%} of the change"
    return f"{text}."


def change_notes(modules: list[ModuleChange], changes: list[Change]) -> list[tuple[str, str]]:
    notes = [("Module", _module_text(module)) for module in modules]
    for change in changes:
        values = f"{change['before'] or 'unset'} -> {change['after'] or 'unset'}"
        notes.append(("Changed", f"{change['name']}: {values}"))
    return notes


def comparison_notes(comparison: Comparison) -> list[tuple[str, str]]:
    """Return a label and a text for each changed module and condition, warning and gate."""
    notes = change_notes(comparison["modules"], comparison["changes"])
    notes += [("Warning", warning) for warning in comparison["warnings"]]
    gate = comparison["gate"]
    if gate:
        text = f"{gate['result']}, at a limit of {gate['limit_pct']:g}%. {gate['why']}"
        notes.append(("Gate", text))
    return notes


def render_comparison(comparison: Comparison, style: Style) -> str:
    verdict = comparison["verdict"]
    headline = paragraph("", f"{verdict}: {comparison_headline(comparison)}")
    lines = style.paint_first(headline, verdict, comparison_severity(comparison))
    for label, name in side_names(comparison):
        lines += paragraph(f"{label}:".ljust(len("Before: ")), name)
    lines += ["", *map(_text_row, comparison_rows(comparison)), ""]
    for label, text in comparison_notes(comparison):
        lines += paragraph(f"{label}: ", text)
    return "\n".join(lines).rstrip() + "\n"


def _text_row(row: Row) -> str:
    label = f"  {row.label}" if row.is_indented else row.label
    return f"{label:<17}{row.before:>21}{row.after:>22}"


def render_comparison_as_markdown(comparison: Comparison) -> str:
    header, *rows = map(_markdown_row, comparison_rows(comparison))
    lines = [f"**{comparison['verdict']}**: {comparison_headline(comparison)}", ""]
    lines += [*_markdown_list(side_names(comparison)), ""]
    lines += [header, "|---|--:|--:|", *rows, ""]
    lines += _markdown_list(comparison_notes(comparison))
    return "\n".join(lines).rstrip() + "\n"


def _markdown_list(items: list[tuple[str, str]]) -> list[str]:
    return [f"- **{label}:** {escape_markdown(text)}" for label, text in items]


def _markdown_row(row: Row) -> str:
    cells = [escape_markdown(cell) for cell in (row.label, row.before, row.after)]
    if row.is_indented:  # A bare "p99" would not say which row it details.
        cells[0] = f"&emsp;{cells[0]}"
    return f"| {' | '.join(cells)} |"
