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
from whyidle.model.summary import PHASES, Rank, Report
from whyidle.render.live_status import percent_text, server_facts
from whyidle.render.serving import latency_rows
from whyidle.render.usage_lines import known, memory_text
from whyidle.units import count, milliseconds, number, phase_label

LONGEST_CHART = 120
SHORTEST_CHART = 12
SMALLEST_PHASE_SHARE = 0.005
HOST_COLUMN_FROM_WIDTH = 72

# Lines and tables, from top to bottom. A Text is one line, and so is each row of a Table.
Section = list[Text | Table]

# The host's readings, with the most useful first: a format, and a factor to its unit.
_HOST_FORMATS = {
    "io_wait_pct": ("I/O wait {:.0f}%", 1),
    "disk_read_bytes_per_s": ("reads {:.0f} MB/s", 1e-6),
    "disk_write_bytes_per_s": ("writes {:.0f} MB/s", 1e-6),
    "runnable": ("{:.0f} runnable", 1),
    "blocked": ("{:.0f} blocked", 1),
}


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
    for phase in PHASES:
        time_ms = steps["phases_ms"].get(phase) or 0
        share = time_ms / mean_ms
        if share >= SMALLEST_PHASE_SHARE:
            texts = (
                f"  {phase_label(phase, is_short=True)}",
                milliseconds(time_ms),
                f"{share:.0%}",
            )
            table.add_row(*map(line, texts), _Bar(share, phase))
    rates = {"samples": steps["samples_per_s"], "tokens": steps["tokens_per_s"]}
    facts = [f"{number(rate)} {unit}/s" for unit, rate in rates.items() if rate]
    facts += [f"p99 {milliseconds(steps['time_ms']['p99'] or 0)}", f"{steps['clock']} clock"]
    return [table, line(f"  {', '.join(facts)}", "quiet")]


def server_section(report: Report, server: LatestReadings) -> Section:
    load = _table(Column(min_width=12), Column(ratio=1))
    load.add_row(line("Now"), line(", ".join(server_facts(server)) or "no answer"))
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
    compared = [rank for rank in report["ranks"] if rank["own_ms"] is not None]
    if len(compared) < 2:
        return []
    busiest = sorted(compared, key=_own_ms, reverse=True)[:most_rows]
    longest_ms = _own_ms(busiest[0]) or 1
    blamed = {report["verdict"]["rank"], *(report["verdict"]["ranks"] or ())}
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
    for rank in sorted(busiest, key=lambda rank: rank["rank"]):
        waiting_ms = rank["waiting_ms"] or 0
        texts = [str(rank["rank"]), milliseconds(_own_ms(rank)), milliseconds(waiting_ms)]
        if shows_hosts:
            texts.insert(1, rank["host"])
        style = "blamed" if rank["rank"] in blamed else "quiet"
        table.add_row(*map(line, texts), _Bar(_own_ms(rank) / longest_ms, style))
    return [table]


def _own_ms(rank: Rank) -> float:
    return rank["own_ms"] or 0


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
    idlest = sorted(view.gpus, key=lambda gpu: gpu.latest.get("util_pct", -1))[:most_rows]
    shown = [gpu for gpu in view.gpus if any(gpu is other for other in idlest)]
    if shown:
        section.append(_usage_table([_gpu_row(gpu) for gpu in shown], width))
    if len(shown) < len(view.gpus):
        section.append(line(f"  and {count(len(view.gpus) - len(shown), 'busier GPU')}", "quiet"))
    if view.host:
        section.append(_usage_table([_host_row(view.host)], width))
    return section


def _gpu_row(gpu: LatestReadings) -> _UsageRow:
    latest = gpu.latest

    def reading(name: str, template: str) -> str:
        if name not in latest:
            return ""
        return template.format(latest[name])

    memory = ""
    if "memory_used_bytes" in latest and "memory_total_bytes" in latest:
        memory = f"{memory_text(latest['memory_used_bytes'], latest['memory_total_bytes']):>12}"
    details = [
        memory,
        reading("power_w", "{:>3.0f} W"),
        reading("temperature_c", "{:>2.0f} C"),
        printable(", ".join(gpu.programs))[:28],
        reading("sm_clock_mhz", "{:>4.0f} MHz"),
        printable(gpu.name or "").removeprefix("NVIDIA ")[:22],
    ]
    name = f"{printable(gpu.host or 'GPU')[-14:]} {gpu.index}"
    history = _Sparkline(gpu.history, fmean, "forward", top=100, ends_at_right_edge=True)
    return _UsageRow(name, latest.get("util_pct"), history, details)


def _host_row(host: LatestReadings) -> _UsageRow:
    latest = host.latest
    details = []
    if "ram_used_bytes" in latest:
        details.append(f"{memory_text(latest['ram_used_bytes'], latest['ram_total_bytes']):>12}")
    if latest.get("swap_in_bytes_per_s"):
        details.append(f"swapping {latest['swap_in_bytes_per_s'] / 1e6:.1f} MB/s")
    for name, (template, factor) in _HOST_FORMATS.items():
        if name in latest:
            details.append(template.format(latest[name] * factor))
    history = _Sparkline(host.history, fmean, "optimizer", top=100, ends_at_right_edge=True)
    return _UsageRow("CPU", latest.get("cpu_pct"), history, details)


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
            line(percent_text(row.busy_pct)),
            row.history,
        ]
        table.add_row(*cells, *(line(f" {row.details[index]}") for index in shown_details))
    return table
