"""Gathers what the templates show: for a report, a live view and a comparison.

A figure's words come from the functions that the terminal uses too, and are never made here.
"""

from __future__ import annotations

from whyidle.masking import shareable
from whyidle.model.charts import Charts, Readings
from whyidle.model.comparison import Comparison
from whyidle.model.live import View
from whyidle.model.summary import Model, Report, Serving, TracedDevice, TraceSummary
from whyidle.render import live_readings, live_status, mesh, serving, steps, trace, usage_lines
from whyidle.render.comparison import (
    comparison_headline,
    comparison_notes,
    comparison_rows,
    comparison_severity,
    side_names,
)
from whyidle.render.html import bars, model_tables
from whyidle.render.html.chart_data import chart_data
from whyidle.render.html.roofline import roofline
from whyidle.render.html.templating import render_page
from whyidle.render.model import memory_parts_text
from whyidle.render.outcome import has_failed, is_of_a_run, title_line
from whyidle.render.ranks import compared_ranks, rank_rows
from whyidle.render.table import row_groups, totals_text
from whyidle.units import milliseconds

MOST_TABLE_ROWS = 16  # A policy: two nodes' ranks or GPUs.


def render_html(report: Report, charts: Charts) -> str:
    data = None  # A page with no charts needs no script.
    if charts.step_chart or charts.readings or charts.heat:
        data = chart_data(charts)
    return render_page(
        "report.html",
        title=title_line(report),
        has_failed=has_failed(report) and is_of_a_run(report),
        chart_data=data,
        **_report_variables(report, charts),
    )


def render_live_html(view: View) -> str:
    name = live_status.target_name(view)
    status = live_status.status_text(view)
    return render_page(
        "live.html",
        title=f"{name} {status}",
        name=name,
        status=status,
        severity=live_status.status_severity(view),
        has_ended=live_status.has_ended(view),
        is_stale=bool(view.why_stale),
        notices=live_status.notices(view),
        chart_data=chart_data(view.charts),
        **_latest_variables(view),
        **_report_variables(view.report, view.charts),
    )


def render_comparison_as_html(comparison: Comparison, readings: list[Readings]) -> str:
    data = None
    if readings:
        data = chart_data(Charts(readings=readings))
    header, *rows = comparison_rows(comparison)
    return render_page(
        "comparison.html",
        title=f"whyidle: {comparison['verdict']}",
        verdict=comparison["verdict"],
        severity=comparison_severity(comparison),
        headline=comparison_headline(comparison),
        notes=side_names(comparison) + comparison_notes(comparison),
        mean_steps=bars.mean_steps(comparison),
        header=header,
        rows=rows,
        chart_data=data,
    )


def _latest_variables(view: View) -> dict[str, object]:
    """Return the latest readings: a server's figures, and a row for each GPU and the host."""
    gpus = live_readings.idlest_gpus(view.gpus, MOST_TABLE_ROWS)
    rows = [
        (
            f"{gpu.host or ''} GPU {gpu.index}",
            live_readings.busy_text(gpu.latest.get("util_pct")),
            live_readings.gpu_details(gpu),
        )
        for gpu in gpus
    ]
    if view.host:
        busy = live_readings.busy_text(view.host.latest.get("cpu_pct"))
        rows.append(("CPU", busy, live_readings.host_details(view.host)))
    server_figures = []
    if view.server:
        server_figures = live_readings.server_figures(view.server)
    return {
        "server_figures": server_figures,
        "usage_rows": rows,
        "gpu_count": len(view.gpus),
        "shown_gpu_count": len(gpus),
    }


def _report_variables(report: Report, charts: Charts) -> dict[str, object]:
    """Return what report.html needs, apart from its title and the charts' data."""
    device = trace.judged_device(report["trace"])
    variables: dict[str, object] = {
        "report": report,
        "source": charts.source,
        "has_timeline": bool(charts.step_chart or charts.readings),
        "step_chart": charts.step_chart,
        "has_heat_map": charts.heat is not None,
        "rank_steps": bars.rank_steps(report),
        "device": device,
        "machine_rows": _machine_rows(report),
        "rank_rows": rank_rows(report, MOST_TABLE_ROWS),
        "rank_count": len(compared_ranks(report)),
        "mesh_rows": mesh.mesh_rows(report),
        "condition_rows": list(shareable(report["conditions"]).items()),
    }
    if report["serving"]:
        variables |= _serving_variables(report["serving"])
    else:
        variables |= _step_variables(report)
        variables["typical_step"] = bars.typical_step(report, charts.step_chart)
    if report["table"]:
        variables["table_groups"] = row_groups(report["table"])
        variables["table_note"] = totals_text(report["table"])
    if report["loader"]:
        variables["loader_bars"] = bars.share_bars(report["loader"]["batch_ms"], milliseconds)
    if report["model"]:
        variables |= _model_variables(report["model"], report)
    if report["trace"] and device:
        variables |= _trace_variables(report["trace"], device)
    return variables


def _step_variables(report: Report) -> dict[str, object]:
    figures = report["steps"]
    return {
        "steps_text": ", ".join(
            filter(None, [steps.count_text(report), steps.origin_text(report)])
        ),
        "step_figures": steps.time_figures(figures) + steps.rate_figures(figures),
        "phase_bars": steps.shown_phases(report),
    }


def _model_variables(model: Model, report: Report) -> dict[str, object]:
    variables: dict[str, object] = {
        "model_rows": model_tables.figure_rows(model, report),
        "module_rows": model_tables.tree_rows(model["modules"]),
        "operator_rows": model_tables.operator_rows(model["operators"]),
        "roofline": roofline(model),
    }
    if model["memory"] and memory_parts_text(model["memory"]):  # Or every part would read 0.00.
        variables["memory_bars"] = model_tables.memory_bars(model["memory"])
        variables["memory_note"] = model_tables.memory_note(model["memory"])
    return variables


def _trace_variables(summary: TraceSummary, device: TracedDevice) -> dict[str, object]:
    idlest_first = sorted(
        summary["devices"], key=lambda it: (it is not device, trace.busy_share(it))
    )
    shown_ids = set(map(id, idlest_first[:MOST_TABLE_ROWS]))
    rows = [
        (
            trace.device_place(each),
            trace.share_of_steady(each, each["steady_busy_us"]),
            trace.share_of_steady(each, each["exposed_communication_us"]),
            each is device,
        )
        for each in summary["devices"]
        if id(each) in shown_ids
    ]
    return {
        "device_name": ", ".join(
            filter(None, [trace.device_model(device), trace.device_place(device)])
        ),
        "device_figures": trace.device_figures(device),
        "device_bars": bars.device_bars(device),
        "devices_text": trace.other_devices_text(summary),
        "device_rows": rows,
        "kernels_text": trace.kernels_text(device),
        "kernel_rows": list(zip(trace.kernel_shares(device), device["top_kernels"], strict=True)),
        "copies_text": trace.slowest_copies_text(device),
    }


def _serving_variables(figures: Serving) -> dict[str, object]:
    return {
        "request_figures": serving.total_figures(figures) + serving.size_figures(figures),
        "latency_rows": serving.latency_rows(figures),
        "has_bucket_ranges": serving.has_bucket_ranges(figures),
        "phases_title": serving.phases_title(figures),
        "request_bars": serving.phase_shares(figures),
        "concurrency_rows": serving.concurrency_rows(figures),
    }


def _machine_rows(report: Report) -> list[tuple[str, str]]:
    texts = {}
    if report["serving"]:
        texts["Set-up"] = serving.setup_text(report["serving"])
    if is_of_a_run(report):
        texts["Time"] = usage_lines.stages_text(report["stages_s"])
    texts["Ranks"] = usage_lines.ranks_text(report)
    if report["gpus"]:
        texts["GPU"] = usage_lines.gpus_text(report["gpus"])
    if report["host"]:
        texts["Host"] = usage_lines.host_text(report["host"])
    texts["Cost"] = usage_lines.cost_text(report["cost"])
    return [(label, text) for label, text in texts.items() if text]
