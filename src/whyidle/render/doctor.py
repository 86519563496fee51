"""Lays out the results of `whyidle doctor` for a terminal."""

from __future__ import annotations

from whyidle.model.machine import Check
from whyidle.render.style import Style, paragraph

_SEVERITIES = {"ok": "info", "unknown": "warning", "warning": "warning", "problem": "critical"}


def render_checks(checks: list[Check], style: Style) -> str:
    lines = []
    for check in checks:
        status = check["status"]
        label = f"{status:<9}{check['name']:<10}"
        lines += style.paint_first(paragraph(label, check["found"]), status, _SEVERITIES[status])
        lines += paragraph(" " * len(label), check["fix"] or "")
    return "\n".join(lines) + "\n"
