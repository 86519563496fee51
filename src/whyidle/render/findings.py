"""A finding in words, for every view."""

from __future__ import annotations

from whyidle.model.summary import Finding, Report
from whyidle.render.style import WIDTH, Style, paragraph, title
from whyidle.units import duration, money, ranks


def render_finding(found: Finding, style: Style) -> str:
    return "\n".join(in_full(found, style)) + "\n"


def blamed_ranks(found: Finding) -> str:
    blamed = found.get("ranks") or ([] if found["rank"] is None else [found["rank"]])
    return f" on {ranks(blamed)}" if blamed else ""


def headline_of(found: Finding) -> str:
    return f"{title(found['kind'])}{blamed_ranks(found)}: {found['headline']}"


def in_full(verdict: Finding, style: Style, width: int = WIDTH) -> list[str]:
    name = title(verdict["kind"])
    lines = paragraph("", headline_of(verdict), width)
    lines[0] = lines[0].replace(name, style.paint(name, verdict["severity"]), 1)
    lines += paragraph("Why:  ", verdict["evidence"], width)
    if verdict["where"] and verdict["where"] not in verdict["evidence"] + verdict["fix"]:
        lines += paragraph("At:   ", verdict["where"], width)
    lines += paragraph("Fix:  ", verdict["fix"], width)
    return lines + paragraph("Gain: ", _gain(verdict), width)


def other_findings(report: Report) -> str:
    return "; ".join(
        _in_brief(found)
        for found in report["findings"][1:]
        if found.get("ranks") or not 0 < (found["speedup"] or 0) < 1.05
    )


def facts_of(found: Finding) -> dict[str, str]:
    facts = {"Why": found["evidence"], "At": found["where"], "Fix": found["fix"]}
    return {name: text for name, text in {**facts, "Gain": _gain(found)}.items() if text}


def _gain(found: Finding) -> str:
    bounds, saved_s = found.get("speedup_range"), found.get("saved_s")
    if not found["speedup"]:
        return f"up to {bounds[-1]:.1f}x" if bounds else ""
    text = f"about {found['speedup']:.1f}x"
    text += f" ({bounds[0]:.1f}x to {bounds[-1]:.1f}x)" if bounds else ""
    text += f", saving {duration(saved_s)} of this run" if saved_s else ""
    return text + (f", worth {money(saved)}" if (saved := found.get("saved_cost")) else "")


def _in_brief(found: Finding) -> str:
    gain = found["speedup"] and f"{found['speedup']:.1f}x"
    facts = found.get("ranks") and ranks(found["ranks"] or ()), found["cause"], found["where"], gain
    details = ", ".join(str(fact) for fact in facts if fact)
    return title(found["kind"]) + (f" ({details})" if details else "")
