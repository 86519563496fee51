"""`whyidle doctor`'s findings."""

from __future__ import annotations

from whyidle.model.machine import Check
from whyidle.render.style import Style, paragraph

_SEVERITIES = {"ok": "info", "unknown": "warning", "warning": "warning", "problem": "critical"}


def render_checks(checks: list[Check], style: Style) -> str:
    lines = []
    for check in checks:
        status, label = check["status"], f"{check['status']:<9}{check['name']:<10}"
        first, *rest = paragraph(label, check["found"])
        lines += [first.replace(status, style.paint(status, _SEVERITIES[status]), 1), *rest]
        lines += paragraph(" " * len(label), check["fix"] or "")
    return "\n".join(lines) + "\n"
