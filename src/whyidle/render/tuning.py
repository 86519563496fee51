"""The result of tuning, for a terminal."""

from __future__ import annotations

from whyidle.changes import described
from whyidle.escaping import printable
from whyidle.model.tuning import Best, Trial, Tuning
from whyidle.render.findings import render_finding
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds

_CHANGE_WIDTH = 46


def render_tuning(tuning: Tuning, style: Style) -> str:
    best, trials = tuning["best"], tuning["trials"]
    tried = [trial for trial in trials if trial["stage"] in ("ceiling", "candidate")]
    sections = [_outcome(best, tried, style), _table(tried)]
    if best:
        sections.append([_as_code(line) for line in best["diff"].split("\n")[:-1]])
        sections.append([line for text in best["by_hand"] for line in paragraph("Also: ", text)])
    sections.append([line for text in tuning["warnings"] for line in paragraph("Note: ", text)])
    if tuning["findings"]:
        sections.append(["What is left:", render_finding(tuning["findings"][0], style).rstrip()])
    sections.append(
        [f"{count(len(trials), 'trial')} in {duration(tuning['time_s'])}. No file was edited."]
    )
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def _as_code(line: str) -> str:
    return "\t".join(map(printable, line.removesuffix("\r").split("\t")))


def _outcome(best: Best | None, tried: list[Trial], style: Style) -> list[str]:
    if best is None:
        has_tried = any(trial["stage"] == "candidate" for trial in tried)
        why = "no change was proved faster." if has_tried else "no change was there to try."
        return [f"{style.paint('NOTHING HELPED', 'warning')}: {why}"]
    low, high = best["speedup_interval"]
    text = f"{best['speedup']:.2f}x (95%: {low:.2f}x to {high:.2f}x)"
    lines = paragraph("", f"FASTER: {text} with {described(best['changes'])}.")
    lines[0] = lines[0].replace("FASTER", style.paint("FASTER", "info"), 1)
    text = f"A step takes {milliseconds(best['after_ms'])}, down from "
    text += f"{milliseconds(best['before_ms'])}, over {best['pairs']} fresh pairs of runs."
    text += f" The forecast was {best['forecast']:.2f}x." if best["forecast"] else ""
    text += " The loss curves agree." if best["losses_agree"] else " No loss curves were compared."
    return lines + paragraph("", text)


def _table(tried: list[Trial]) -> list[str]:
    lines = [f"{'Tried':<{_CHANGE_WIDTH}}{'forecast':>10}{'measured':>10}{'step':>12}"]
    for trial in tried:
        is_ceiling = trial["stage"] == "ceiling"
        name = "(the ceiling: input taken out)" if is_ceiling else described(trial["changes"])
        if len(name) >= _CHANGE_WIDTH:
            lines, name = [*lines, *paragraph("", name)], ""
        forecast, speedup = (
            f"{x:.2f}x" if x else "-" for x in (trial["forecast"], trial["speedup"])
        )
        step = milliseconds(trial["step_ms"]) if trial["step_ms"] else "-"
        lines.append(f"{name:<{_CHANGE_WIDTH}}{forecast:>10}{speedup:>10}{step:>12}")
        lines += paragraph("  Rejected: ", trial["rejected"] or "")
    return lines if tried else []
