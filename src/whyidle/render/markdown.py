"""A report for an issue or a pull request, and how users' text is made safe for one."""

from __future__ import annotations

import re

from whyidle.escaping import printable
from whyidle.model.summary import Report
from whyidle.render.findings import facts_of
from whyidle.render.style import Style, title
from whyidle.render.text import render_text

# Less what is plain in num_workers and train.py:9.
_MEANS_SOMETHING = re.compile(
    r"[\\`*\[\]<>&|~@#$!]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=[\w/])(?!\d+(?![\w:]))"
)


def escaped(text: str) -> str:
    """As character references, which also keeps @name and #12 from becoming links."""
    return _MEANS_SOMETHING.sub(lambda c: f"&#{ord(c[0])};", printable(text))


def render_markdown(report: Report) -> str:
    lines = []
    for found in report["findings"]:
        facts = facts_of(found)
        lines += [f"**{escaped(title(found['kind']))}**: {escaped(found['headline'])}", ""]
        lines += [*(f"- **{name}:** {escaped(text)}" for name, text in facts.items()), ""]
    text = render_text(report, Style(), with_findings=False)
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return "\n".join([*lines, fence, text + fence]) + "\n"
