"""The tables of a live view in a terminal."""

from __future__ import annotations

from statistics import fmean

from whyidle.escaping import printable
from whyidle.model.live import LatestReadings, View
from whyidle.model.summary import PHASES, Rank, Report
from whyidle.render.cells import fitted, sparkline
from whyidle.render.serving import latency_rows
from whyidle.render.style import Style
from whyidle.units import GIB, count, milliseconds, number

LONGEST_CHART, SHORTEST_CHART = 120, 12
SMALLEST_SHARE = 0.005


def _bar(style: Style, share: float, label: str, width: int, colour: str) -> str:
    bar = style.bar(share, min(width - len(label), LONGEST_CHART)).rstrip()
    bar = bar.replace("█", "▆")  # Or neighbouring rows would run together.
    return label + style.paint(bar, colour)


def work(view: View, style: Style, width: int) -> list[str]:
    if view.server:
        return _server(view, view.server, style, width)
    steps, step_chart = view.report["steps"], view.charts.step_chart
    if not (mean_ms := steps["time_ms"]["mean"]) or not step_chart:
        return []
    label = f"{'Step':<12}{milliseconds(mean_ms):>10}       "
    warm = len(step_chart.events.get("warm-up", ()))
    chart = sparkline(
        step_chart.slowest_ms[warm:], min(width - len(label), LONGEST_CHART), style, max
    )
    lines = [label + chart]
    for name in PHASES:
        if (time_ms := steps["phases_ms"].get(name) or 0) >= SMALLEST_SHARE * mean_ms:
            label = f"  {name:<10}{milliseconds(time_ms):>10} {time_ms / mean_ms:>4.0%}  "
            lines.append(_bar(style, time_ms / mean_ms, label, width, name))
    rates = {"samples": steps["samples_per_s"], "tokens": steps["tokens_per_s"]}
    facts = [f"{number(rate)} {unit}/s" for unit, rate in rates.items() if rate]
    facts += [f"p99 {milliseconds(steps['time_ms']['p99'] or 0)}", f"{steps['clock']} clock"]
    return [*lines, style.paint(f"  {', '.join(facts)}", "quiet")]


def server_facts(server: LatestReadings) -> list[str]:
    latest = server.latest
    facts = [f"{latest[name]:.0f} {name}" for name in ("running", "waiting") if name in latest]
    facts += [f"KV cache {latest['kv_cache']:.0%}"] if "kv_cache" in latest else []
    return facts + (
        [f"{number(latest['tokens_per_s'])} tokens/s"] if "tokens_per_s" in latest else []
    )


def _server(view: View, server: LatestReadings, style: Style, width: int) -> list[str]:
    lines = [f"{'Now':<13}{', '.join(server_facts(server)) or 'no answer'}"]
    chart = sparkline(server.history, min(width - 13, LONGEST_CHART), style, fmean)
    lines.append(f"{'Tokens/s':<13}{style.paint(chart, 'forward')}")
    if (serving := view.report["serving"]) and (rows := latency_rows(serving)):
        lines.append(style.paint(f"{'ms':<13}{'mean':>9}{'median':>18}{'p95':>18}", "quiet"))
        lines += ["{:<13}{:>9}{:>18}{:>18}".format(*row) for row in rows]
    return lines


def ranks(report: Report, style: Style, width: int, most_rows: int) -> list[str]:
    compared = [rank for rank in report["ranks"] if rank.get("own_ms") is not None]
    if len(compared) < 2:
        return []

    def own_ms(rank: Rank) -> float:
        return rank.get("own_ms") or 0

    busiest = sorted(compared, key=own_ms, reverse=True)[:most_rows]
    blamed = {report["verdict"]["rank"], *(report["verdict"].get("ranks") or ())}
    has_hosts = width >= 72 and len({rank["host"] for rank in compared}) > 1
    heading = (
        f"{'Rank':<6}{'host':<{14}}"[: 6 + 14 * has_hosts] + f"{'own work':>10}{'waiting':>11}"
    )
    heading += f"  top {most_rows} of {len(compared):,}" * (len(compared) > most_rows)
    lines = [style.paint(heading, "quiet")]
    for rank in sorted(busiest, key=lambda rank: rank["rank"]):
        label = f"{rank['rank']:<6}" + (fitted(printable(rank["host"]), 13) + " ") * has_hosts
        label += (
            f"{milliseconds(own_ms(rank)):>10}{milliseconds(rank.get('waiting_ms') or 0):>11}  "
        )
        share, colour = own_ms(rank) / (own_ms(busiest[0]) or 1), "quiet"
        lines.append(
            _bar(style, share, label, width, "input" if rank["rank"] in blamed else colour)
        )
    return lines


def gpus(dials: list[LatestReadings], style: Style, width: int, most_rows: int) -> list[str]:
    idlest = sorted(dials, key=lambda dial: dial.latest.get("util_pct", -1))[:most_rows]
    shown = [dial for dial in dials if any(dial is other for other in idlest)]
    rows = [_of_a_gpu(dial) for dial in shown]
    lines = _table(shown, rows, style, width)
    if len(shown) < len(dials):
        lines.append(style.paint(f"  and {count(len(dials) - len(shown), 'busier GPU')}", "quiet"))
    return lines


def _of_a_gpu(dial: LatestReadings) -> list[str]:
    latest, memory = dial.latest, ""
    if "memory_used_bytes" in latest and "memory_total_bytes" in latest:
        used, total = latest["memory_used_bytes"] / GIB, latest["memory_total_bytes"] / GIB
        memory = f"{used:>5.1f}/{total:.0f} GiB"
    return [
        f"{printable(dial.host)[-14:]} {dial.index}" if dial.host else f"GPU {dial.index}",
        memory,
        *(
            f"{latest[name]:>{digits}.0f} {unit}" if name in latest else ""
            for name, digits, unit in (("power_w", 3, "W"), ("temperature_c", 2, "C"))
        ),
        printable(", ".join(dial.programs))[:28],
        f"{latest['sm_clock_mhz']:>4.0f} MHz" if "sm_clock_mhz" in latest else "",
        printable(dial.name or "").removeprefix("NVIDIA ")[:22],
    ]


def host(dial: LatestReadings | None, style: Style, width: int) -> list[str]:
    if dial is None:
        return []
    latest, facts = dial.latest, []
    if "ram_used_bytes" in latest:
        used, total = latest["ram_used_bytes"] / GIB, latest["ram_total_bytes"] / GIB
        facts.append(f"{used:>5.1f}/{total:.0f} GiB")
    forms = {
        "io_wait_pct": ("I/O wait {:.0f}%", 1),
        "disk_read_bytes_per_s": ("reads {:.0f} MB/s", 1e-6),
        "disk_write_bytes_per_s": ("writes {:.0f} MB/s", 1e-6),
        "runnable": ("{:.0f} runnable", 1),
        "blocked": ("{:.0f} blocked", 1),
    }
    if latest.get("swap_in_bytes_per_s"):
        forms = {"swap_in_bytes_per_s": ("swapping {:.1f} MB/s", 1e-6), **forms}
    facts += [form.format(latest[n] * scale) for n, (form, scale) in forms.items() if n in latest]
    return _table([dial], [["CPU", *facts]], style, width)


def _table(
    dials: list[LatestReadings], rows: list[list[str]], style: Style, width: int
) -> list[str]:
    """A name, how busy it is, its course, and as many further columns as fit."""
    if not rows:
        return []
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    name_width = max(name_width, len("GPU 0"))
    chart_width = min(max(width * 3 // 8, SHORTEST_CHART), LONGEST_CHART)
    lines = []
    for dial, (name, *cells) in zip(dials, rows, strict=True):
        busy_pct = dial.latest.get("util_pct", dial.latest.get("cpu_pct"))
        chart = sparkline(dial.history, chart_width, style, fmean, top=100).rjust(chart_width)
        line = f"{name:<{name_width}} {'?' if busy_pct is None else f'{busy_pct:.0f}%':>4}  "
        left = width - len(line) - chart_width
        line += style.paint(chart, "optimizer" if name == "CPU" else "forward")
        for cell, cell_width in zip(cells, widths, strict=True):
            if cell_width and (left := left - cell_width - 2) >= 0:
                line += f"  {cell:<{cell_width}}"
        lines.append(line)
    return lines
