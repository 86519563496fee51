"""Lays out a finding's headline, evidence, fix and gain, for every format."""

from __future__ import annotations

from whyidle.model.summary import Finding, Report
from whyidle.render.style import WIDTH, Style, kind_title, paragraph
from whyidle.units import duration, money, ranks

# Policy: a smaller gain is not worth room on the one screen. It stays in the JSON and the page.
SMALLEST_LISTED_SPEEDUP = 1.05


def render_finding(finding: Finding, style: Style) -> str:
    return "\n".join(finding_lines(finding, style)) + "\n"


def finding_title(finding: Finding) -> str:
    """Return the kind and the ranks that it blames, such as "STRAGGLER on rank 3"."""
    title = kind_title(finding["kind"])
    if finding["ranks"]:
        return f"{title} on {ranks(finding['ranks'])}"
    if finding["rank"] is not None:
        return f"{title} on {ranks([finding['rank']])}"
    return title


def titled_headline(finding: Finding) -> str:
    return f"{finding_title(finding)}: {finding['headline']}"


def finding_lines(finding: Finding, style: Style, width: int = WIDTH) -> list[str]:
    headline = paragraph("", titled_headline(finding), width)
    lines = style.paint_first(headline, kind_title(finding["kind"]), finding["severity"])
    lines += paragraph("Why:  ", finding["evidence"], width)
    where = finding["where"]
    if where and where not in finding["evidence"] + finding["fix"]:  # A place is given only once.
        lines += paragraph("At:   ", where, width)
    lines += paragraph("Fix:  ", finding["fix"], width)
    return lines + paragraph("Gain: ", gain_text(finding), width)


def gain_text(finding: Finding) -> str:
    bounds = finding["speedup_range"]
    if not finding["speedup"]:
        if bounds:
            return f"up to {bounds[-1]:.1f}x"
        return ""
    text = f"about {finding['speedup']:.1f}x"
    if bounds:
        text += f" ({bounds[0]:.1f}x to {bounds[-1]:.1f}x)"
    if finding["saved_s"]:
        text += f", saving {duration(finding['saved_s'])} of this run"
    if finding["saved_cost"]:
        text += f", worth {money(finding['saved_cost'])}"
    return text


def other_findings_text(report: Report) -> str:
    """Return the findings after the verdict, in a few words each."""
    listed = filter(_is_worth_listing, report["findings"][1:])
    return "; ".join(map(_brief_text, listed))


def _is_worth_listing(finding: Finding) -> bool:
    if finding["ranks"]:
        return True
    gains_little = 0 < (finding["speedup"] or 0) < SMALLEST_LISTED_SPEEDUP
    return not gains_little


def _brief_text(finding: Finding) -> str:
    details = []
    if finding["ranks"]:
        details.append(ranks(finding["ranks"]))
    if finding["cause"]:
        details.append(finding["cause"])
    if finding["where"]:
        details.append(finding["where"])
    if finding["speedup"]:
        details.append(f"{finding['speedup']:.1f}x")
    title = kind_title(finding["kind"])
    if not details:
        return title
    return f"{title} ({', '.join(details)})"
