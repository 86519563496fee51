"""The cards of a report's page that need no script."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

from whyidle.model.charts import MOST_CAUSES, Block
from whyidle.model.summary import PHASES, Finding, LoaderCosts, Serving, TraceSummary
from whyidle.render import files
from whyidle.render.findings import blamed_ranks, facts_of
from whyidle.render.html.markup import Html, card, table, tag
from whyidle.render.serving import counts_of, latency_rows, setup_text, sizes_of
from whyidle.render.style import title
from whyidle.units import microseconds, milliseconds, number

SHOWN_KERNELS = 8


def finding(found: Finding, source: dict[int, str], heading: str) -> Html:
    rows = []
    for name, text in facts_of(found).items():
        listing = _listing(source, text) if name == "At" else None
        rows += [tag("dt", name), tag("dd", text, listing)]
    headline = found["headline"]
    return tag(
        f"section.card.finding.{found['severity']}",
        tag("p.kind", title(found["kind"]) + blamed_ranks(found), tag("small", found["severity"])),
        tag(heading, headline[:1].upper() + headline[1:]),
        tag("dl", *rows),
    )


def _listing(source: dict[int, str], where: str) -> Html | None:
    lines = [
        tag("mark" if where.endswith(f":{at}") else "span", tag("i", str(at)), text)
        for at, text in source.items()
    ]
    return tag("pre.scroll", *lines) if lines else None


def colours_of_causes(largest_first: Iterable[str]) -> dict[str, str]:
    """Each colour goes by the name of the phase that has it."""
    spare = iter(("residual", "h2d", "collective", "optimizer"))
    causes = [name for name in largest_first if name not in ("busy", "other")][:MOST_CAUSES]
    return {"busy": "backward"} | {c: "input" if c == "input" else next(spare) for c in causes}


def bars(
    amounts: Mapping[str, float | None],
    show: Callable[[float], str],
    colours: Mapping[str, str] = {},
) -> Html | None:
    known = {name: amount for name, amount in amounts.items() if amount}
    rows = []
    for name, amount in known.items():
        share = amount / (sum(known.values()) or 1)
        bar = tag("div.bar", style=f"width:{share:.1%}", **{"data-phase": colours.get(name, name)})
        rows.append((name.replace("_", " "), show(amount), f"{share:.0%}", bar))
    return table((), rows, "bars")


def _lane(blocks: list[Block], whole_ms: float) -> Html:
    drawn = (
        tag(
            "div.bar",
            tag("span", phase),
            style=f"left:{start_ms / whole_ms:.2%};width:{length_ms / whole_ms:.2%}",
            title=f"{phase}: {milliseconds(length_ms)}",
            **{"data-phase": phase},
        )
        for phase, start_ms, length_ms in blocks
    )
    return tag("div.lane", *drawn)


def stacked(figures: dict[str, float | None], whole_ms: float) -> Html:
    lengths_ms = [figures[f"{phase}_ms"] or 0 for phase in PHASES]
    blocks = map(Block, PHASES, itertools.accumulate(lengths_ms, initial=0), lengths_ms)
    return _lane([block for block in blocks if block.length_ms], whole_ms or 1)


def key(phases: Iterable[str]) -> Html:
    return tag("p.key", *(tag("span", phase, **{"data-phase": phase}) for phase in phases))


def lanes(by_lane: dict[str, list[Block]]) -> Html | None:
    ends_ms = (block.start_ms + block.length_ms for its in by_lane.values() for block in its)
    if not (whole_ms := max(ends_ms, default=0)):
        return None

    rows = [(name, _lane(blocks, whole_ms)) for name, blocks in by_lane.items()]
    scale = tag("div.scale", tag("span", "0"), tag("span", milliseconds(whole_ms)))
    note = "The model ran on the CPU, so there is no device lane."
    if "device" in by_lane:
        note = "Gaps in the device's lane are idle time. Within a phase, it is an estimate."
    seen = dict.fromkeys(block.phase for blocks in by_lane.values() for block in blocks)
    return card("A typical step", table((), [*rows, ("", scale)], "lanes"), key(seen), note=note)


def loader(costs: LoaderCosts | None) -> Html | None:
    if costs is None:
        return None
    note = f"What a batch costs at {costs['where']}, with num_workers={costs['workers']}."
    return card("Inside the loader", bars(costs["batch_ms"], milliseconds), note=note)


def trace(summary: TraceSummary | None) -> list[Html | None]:
    device = files.judged(summary) if summary else None
    if device is None:
        return []
    causes = sorted(device["idle_us"], key=device["idle_us"].__getitem__, reverse=True)
    labels = {"busy": "busy"} | {c: f"idle: {files.CAUSES.get(c, c)}" for c in causes}
    times_us = {"busy": device["steady_busy_us"], **device["idle_us"]}
    colours = {labels[name]: colour for name, colour in colours_of_causes(causes).items()}
    shares = bars({label: times_us[name] for name, label in labels.items()}, microseconds, colours)
    kernels = [
        (tag("code", k["name"], title=k["name"]), f"{k['count']:,}", microseconds(k["time_us"]))
        for k in device["top_kernels"][:SHOWN_KERNELS]
    ]
    return [
        card("The GPU's time", shares),
        card("The longest kernels", table(("", "calls", "time"), kernels, "figures.kernels")),
    ]


def serving(figures: Serving | None) -> list[Html | None]:
    if figures is None:
        return []
    rows = latency_rows(figures)
    note = ". ".join(filter(None, map(", ".join, (counts_of(figures), sizes_of(figures))))) + "."
    note += " A range is the bucket that holds the percentile." * any("-" in r[2][1:] for r in rows)
    levels = [
        (f"{its['concurrency']:.0f}", number(its["token_ms"]), number(its["tokens_per_s"]))
        for its in figures["by_concurrency"]
    ]
    setup = setup_text(figures["setup_s"] or {})
    return [
        card("Latency", table(("ms", "mean", "median", "p95", "p99"), rows), note=note),
        card(
            "Where requests' time goes",
            bars(figures["phases_s"], lambda time_s: f"{number(time_s)} s"),
            note=("" if rows else note) + (f" Left out: {setup}." if setup else ""),
        ),
        card(
            "Latency against concurrency",
            table(("in flight", "ms a token", "tokens/s"), levels) if levels[1:] else None,
        ),
    ]
