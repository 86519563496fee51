"""HTML in which all text is escaped unless it was made here, and the page around it."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from whyidle.escaping import printable

_HERE = Path(__file__).parent
# The page can fetch nothing, whatever it holds.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"


class Html(str):
    pass


def tag(name: str, *children: str | None, **attributes: str) -> Html:
    """`name` may end in classes, as in "div.card.wide"."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    listed = "".join(f' {key}="{_safe(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{listed}>{''.join(_safe(child or '') for child in children)}</{name}>")


def _safe(text: str) -> str:
    return text if isinstance(text, Html) else html.escape(printable(text))


def card(title: str, *children: str | None, note: str = "") -> Html | None:
    if not any(children):
        return None
    return tag("section.card", tag("h2", title), note and tag("p.note", note), *children)


def table(head: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "figures") -> Html | None:
    body = [tag("tr", tag("th", row[0]), *(tag("td", cell) for cell in row[1:])) for row in rows]
    header = tag("thead", tag("tr", *(tag("th", cell) for cell in head))) if head else None
    return tag("div.scroll", tag(f"table.{kind}", header, tag("tbody", *body))) if body else None


def page(title: str, body: Iterable[str | None], data: object = None, is_live: bool = False) -> str:
    def asset(name: str) -> str:
        return (_HERE / name).read_text(encoding="utf-8")

    styles, scripts, policy = asset("page.css"), "", _POLICY + "; connect-src 'self'" * is_live
    if data is not None:
        styles = asset("uplot/uPlot.min.css") + styles
        text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        library = f"/*! {asset('uplot/LICENSE')} */\n{asset('uplot/uPlot.iife.min.js')}"
        own = asset("charts.js") + asset("live.js") * is_live
        body = [*body, tag("script", Html(text), id="data", type="application/json")]
        scripts = f"<script>{library}\n{own}</script>"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<link rel="icon" href="data:,">{tag("title", title)}<style>{styles}</style></head>\n'
        f"<body>{tag('main', *body)}\n{scripts}</body></html>\n"
    )
