"""Builds the live screen's tables with rich: steps, a server, ranks, GPUs and the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Column, Table
from rich.text import Text

from whyidle.escaping import printable
from whyidle.model.live import LatestReadings, View
from whyidle.model.summary import Report
from whyidle.render import live_readings
from whyidle.render.figures import known, phrases
from whyidle.render.ranks import compared_ranks, rank_rows
from whyidle.render.serving import latency_rows
from whyidle.render.steps import origin_text, phase_shares, rate_figures
from whyidle.units import count, milliseconds, phase_label

LONGEST_CHART = 120
SHORTEST_CHART = 12
SMALLEST_PHASE_SHARE = 0.005
HOST_COLUMN_FROM_WIDTH = 72

# Lines and tables, from top to bottom. A Text is one line, and so is each row of a Table.
Section = list[Text | Table]


def line(text: str, style: str = "") -> Text:
    """Return text that never wraps, and that neither rich nor the terminal will interpret."""
    return Text(printable(text), style, no_wrap=True, overflow="crop")


@dataclass(frozen=True)
class _Bar:
    """A bar that fills a share of its table cell."""

    share: float
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        block = "#" if options.ascii_only else "▆"  # Full blocks would join those of the next row.
        length = round(min(self.share, 1) * min(options.max_width, LONGEST_CHART))
        yield line(block * length, self.style)


@dataclass(frozen=True)
class _Sparkline:
    """A one-line chart that starts at zero. An unknown value is a blank."""

    values: Sequence[float | None]
    merge: Callable[[list[float]], float]  # For the values that must share a character.
    style: str = ""
    top: float | None = None
    ends_at_right_edge: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        levels = "_.-~=+*#" if options.ascii_only else "▁▂▃▄▅▆▇"
        points = self._points(min(len(self.values), options.max_width, LONGEST_CHART))
        top = self.top or max(filter(None, points), default=1)
        characters = []
        for point in points:
            if point is None:
                characters.append(" ")
            else:
                characters.append(levels[round(min(point / top, 1) * (len(levels) - 1))])
        chart = "".join(characters)
        if self.ends_at_right_edge:
            # rich's own alignment strips trailing blanks, and old readings would then look new.
            chart = chart.rjust(options.max_width)
        yield line(chart, self.style)

    def _points(self, length: int) -> list[float | None]:
        bounds = [len(self.values) * point // max(length, 1) for point in range(length + 1)]
        groups = (known(self.values[start:stop]) for start, stop in pairwise(bounds))
        return [self.merge(group) if group else None for group in groups]


def _table(*columns: Column) -> Table:
    """Return a table with no rules, and with a header row only if a column has a header."""
    for column in columns:
        column.no_wrap = True
    return Table(
        *columns,
        box=None,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        expand=any(column.ratio for column in columns),
        show_header=any(column.header for column in columns),
        header_style="quiet",
    )


def step_section(view: View) -> Section:
    steps = view.report["steps"]
    step_chart = view.charts.step_chart
    mean_ms = steps["time_ms"]["mean"]
    if not mean_ms or not step_chart:
        return []
    table = _table(
        Column(min_width=11),
        Column(min_width=10, justify="right"),
        Column(min_width=4, justify="right"),
        Column(ratio=1),
    )
    warmup_points = len(step_chart.events.get("warm-up", ()))
    history = _Sparkline(step_chart.slowest_ms[warmup_points:], max)
    table.add_row(line("Step"), line(milliseconds(mean_ms)), None, history)
    for phase in phase_shares(steps):
        if phase.share >= SMALLEST_PHASE_SHARE:
            label = f"  {phase_label(phase.colour, is_short=True)}"
            texts = (label, phase.amount, f"{phase.share:.0%}")
            table.add_row(*map(line, texts), _Bar(phase.share, phase.colour))
    slowest = f"p99 {milliseconds(steps['time_ms']['p99'] or 0)}"
    facts = [phrases(rate_figures(steps)), slowest, origin_text(view.report)]
    return [table, line(f"  {', '.join(filter(None, facts))}", "quiet")]


def server_section(report: Report, server: LatestReadings) -> Section:
    load = _table(Column(min_width=12), Column(ratio=1))
    load.add_row(line("Now"), line(phrases(live_readings.server_figures(server)) or "no answer"))
    load.add_row(line("Tokens/s"), _Sparkline(server.history, fmean, "forward"))
    rows = latency_rows(report["serving"]) if report["serving"] else []
    if not rows:
        return [load]
    latency = _table(
        Column("ms", min_width=12),
        Column("mean", min_width=9, justify="right"),
        Column("median", min_width=17, justify="right"),
        Column("p95", min_width=17, justify="right"),
    )
    for row in rows:
        latency.add_row(*map(line, row[: len(latency.columns)]))
    return [load, latency]


def rank_section(report: Report, width: int, most_rows: int) -> Section:
    """Return a table of the ranks with the most work of their own. Blamed ranks stand out."""
    compared = compared_ranks(report)
    if not compared:
        return []
    shows_hosts = width >= HOST_COLUMN_FROM_WIDTH and len({rank["host"] for rank in compared}) > 1

    columns = [
        Column("Rank", min_width=5),
        Column("own work", min_width=10, justify="right"),
        Column("waiting", min_width=10, justify="right"),
        Column(ratio=1),
    ]
    if len(compared) > most_rows:
        columns[-1].header = f" top {most_rows} of {len(compared):,}"
    if shows_hosts:
        columns.insert(1, Column("host", width=13))
    table = _table(*columns)
    for row in rank_rows(report, most_rows):
        texts = [str(row.rank), row.own, row.waiting]
        if shows_hosts:
            texts.insert(1, row.host)
        style = "blamed" if row.is_blamed else "quiet"
        table.add_row(*map(line, texts), _Bar(row.own_share, style))
    return [table]


@dataclass(frozen=True)
class _UsageRow:
    """A GPU or the host. Its details are in order of usefulness, and any may be empty."""

    name: str
    busy_pct: float | None
    history: _Sparkline
    details: list[str]


def machine_section(view: View, width: int, most_rows: int) -> Section:
    """Return the tables of the idlest GPUs and of the host."""
    section: Section = []
    shown = live_readings.idlest_gpus(view.gpus, most_rows)
    if shown:
        section.append(_usage_table([_gpu_row(gpu) for gpu in shown], width))
    if len(shown) < len(view.gpus):
        section.append(line(f"  and {count(len(view.gpus) - len(shown), 'busier GPU')}", "quiet"))
    if view.host:
        section.append(_usage_table([_host_row(view.host)], width))
    return section


def _gpu_row(gpu: LatestReadings) -> _UsageRow:
    name = f"{printable(gpu.host or 'GPU')[-14:]} {gpu.index}"
    history = _Sparkline(gpu.history, fmean, "forward", top=100, ends_at_right_edge=True)
    details = list(map(printable, live_readings.gpu_details(gpu)))
    return _UsageRow(name, gpu.latest.get("util_pct"), history, details)


def _host_row(host: LatestReadings) -> _UsageRow:
    history = _Sparkline(host.history, fmean, "optimizer", top=100, ends_at_right_edge=True)
    return _UsageRow("CPU", host.latest.get("cpu_pct"), history, live_readings.host_details(host))


def _usage_table(rows: list[_UsageRow], width: int) -> Table:
    """Return a table of names, utilization and its history, and as many details as fit."""
    name_width = max(len("GPU 0"), *(cell_len(row.name) for row in rows))
    chart_width = min(max(width * 3 // 8, SHORTEST_CHART), LONGEST_CHART)
    columns = [
        Column(width=name_width),
        Column(width=len("100%"), justify="right"),
        Column(width=chart_width),
    ]
    # rich would squeeze every column alike, so the details that do not fit are left out here.
    room = width - name_width - len(" 100% ") - chart_width
    shown_details = []
    for index in range(len(rows[0].details)):
        detail_width = max(cell_len(row.details[index]) for row in rows)
        if not detail_width:
            continue
        room -= detail_width + 2  # The table's padding, and the space that leads each detail.
        if room >= 0:
            shown_details.append(index)
            columns.append(Column())
    table = _table(*columns)
    for row in rows:
        cells: list[RenderableType] = [
            line(row.name),
            line(live_readings.busy_text(row.busy_pct)),
            row.history,
        ]
        table.add_row(*cells, *(line(f" {row.details[index]}") for index in shown_details))
    return table
