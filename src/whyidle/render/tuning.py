"""Lays out the result of `whyidle tune` for a terminal."""

from __future__ import annotations

from whyidle.changes import describe_changes
from whyidle.escaping import printable
from whyidle.model.tuning import Best, Trial, Tuning
from whyidle.render.findings import render_finding
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds

_CHANGE_WIDTH = 46


def render_tuning(tuning: Tuning, style: Style) -> str:
    best = tuning["best"]
    tried = [trial for trial in tuning["trials"] if trial["stage"] in ("ceiling", "candidate")]
    if best:
        sections = [
            _gain_lines(best, style),
            _trial_table(tried),
            _diff_lines(best["diff"]),
            _paragraphs("Also: ", best["by_hand"]),
        ]
    else:
        sections = [[_no_gain_line(tried, style)], _trial_table(tried)]
    sections.append(_paragraphs("Note: ", tuning["warnings"]))
    if tuning["findings"]:
        sections.append(["What is left:", render_finding(tuning["findings"][0], style).rstrip()])
    trials = count(len(tuning["trials"]), "trial")
    sections.append([f"{trials} in {duration(tuning['time_s'])}. No file was edited."])
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _paragraphs(label: str, texts: list[str]) -> list[str]:
    return [line for text in texts for line in paragraph(label, text)]


def _diff_lines(diff: str) -> list[str]:
    """Return the diff's lines made printable, except for tabs, which may be indentation."""
    lines = (line.removesuffix("\r") for line in diff.split("\n")[:-1])
    return ["\t".join(map(printable, line.split("\t"))) for line in lines]


def _no_gain_line(tried: list[Trial], style: Style) -> str:
    title = style.paint("NOTHING HELPED", "warning")
    if any(trial["stage"] == "candidate" for trial in tried):
        return f"{title}: no change was proved faster."
    return f"{title}: no change was there to try."


def _gain_lines(best: Best, style: Style) -> list[str]:
    low, high = best["speedup_interval"]
    gain = f"{best['speedup']:.2f}x (95%: {low:.2f}x to {high:.2f}x)"
    headline = paragraph("", f"FASTER: {gain} with {describe_changes(best['changes'])}.")
    evidence = (
        f"A step takes {milliseconds(best['after_ms'])}, down from "
        f"{milliseconds(best['before_ms'])}, over {best['pairs']} fresh pairs of runs."
    )
    if best["forecast"]:
        evidence += f" The forecast was {best['forecast']:.2f}x."
    if best["losses_agree"]:
        evidence += " The loss curves agree."
    else:
        evidence += " No loss curves were compared."
    return style.paint_first(headline, "FASTER", "info") + paragraph("", evidence)


def _trial_table(tried: list[Trial]) -> list[str]:
    if not tried:
        return []
    lines = [_row("Tried", "forecast", "measured", "step")]
    for trial in tried:
        name = _trial_name(trial)
        if len(name) >= _CHANGE_WIDTH:  # A long name gets lines of its own, above its figures.
            lines += paragraph("", name)
            name = ""
        step = milliseconds(trial["step_ms"]) if trial["step_ms"] else "-"
        forecast = _speedup_cell(trial["forecast"])
        lines.append(_row(name, forecast, _speedup_cell(trial["speedup"]), step))
        lines += paragraph("  Rejected: ", trial["rejected"] or "")
    return lines


def _trial_name(trial: Trial) -> str:
    if trial["stage"] == "ceiling":
        return "(the ceiling: input taken out)"
    return describe_changes(trial["changes"])


def _speedup_cell(speedup: float | None) -> str:
    if not speedup:
        return "-"
    return f"{speedup:.2f}x"


def _row(name: str, forecast: str, measured: str, step: str) -> str:
    return f"{name:<{_CHANGE_WIDTH}}{forecast:>10}{measured:>10}{step:>12}"
