"""The report on one screen."""

from __future__ import annotations

from typing import cast

from whyidle.model.summary import (
    PHASES,
    Report,
    Steps,
    Times,
)
from whyidle.render import files
from whyidle.render.context import (
    cost_text,
    gpus_text,
    host_text,
    is_of_a_run,
    ranks_text,
    stages_text,
)
from whyidle.render.findings import in_full, other_findings
from whyidle.render.serving import serving_lines, setup_text
from whyidle.render.style import Style, paragraph
from whyidle.units import count, duration, milliseconds, number

SCREEN_LINES = 23  # One is left for the prompt or the run folder's path.


def render_text(report: Report, style: Style, with_findings: bool = True) -> str:
    is_a_run = is_of_a_run(report)
    lead = [paragraph("", title_line(report)), _verdict(report, style) if with_findings else []]
    stages = paragraph("Time: ", stages_text(report["stages_s"]) if is_a_run else "")
    if serving := report["serving"]:
        lead.append(serving_lines(serving, style))
        stages = paragraph("Set-up: ", setup_text(serving["setup_s"] or {}))
    else:
        lead.append(_steps(report["steps"], _whose(report), style))
    host = paragraph("Host: ", host_text(report["host"]) if is_a_run or report["host"] else "")
    gpus = paragraph("GPU:  ", gpus_text(report["gpus"]) if is_a_run or report["gpus"] else "")
    idle, work = [], []
    if report["trace"] and (device := files.judged(report["trace"])):
        idle = files.idle_lines(report["trace"], device)
        work = [files.kernel_line(device), *files.top_kernels(device), files.copy_lines(device)]
    cost = paragraph("Cost: ", cost_text(report["cost"]))
    context = [
        paragraph("Ranks: ", ranks_text(report)),
        cost,
        idle,
        *work,
        stages,
        gpus,
        host,
        _gaps(report),
    ]
    # They stay in the JSON. A trace's own report keeps its kernels, and may scroll.
    for least_needed in (stages, host, *reversed(work), gpus) if is_a_run else ():
        if sum(map(len, lead + context)) > SCREEN_LINES:
            least_needed.clear()
    sections = [*lead, [line for lines in context for line in lines]]
    texts = ["\n".join(lines) for lines in sections if lines]
    airy = sum(map(len, sections)) + len(texts) - 1 <= SCREEN_LINES
    return ("\n\n" if airy else "\n").join(texts) + "\n"


def title_line(report: Report) -> str:
    return _ending(report) if is_of_a_run(report) else files.inputs_line(report["inputs"])


def _ending(report: Report) -> str:
    job, total_s = report["job"], report["stages_s"]["total"]
    if (serving := report["serving"]) and serving["source"] == job["name"]:
        return f"whyidle: watched {job['name']} for {duration(total_s or 0)}."
    text = {
        "complete": "finished",
        "failed": "failed",
        "killed": f"was killed by {job['signal']}" if job["signal"] else "was killed",
        "running": "is still running",
    }[report["status"]]
    if total_s is not None:
        text += f" after {duration(total_s)}"
    if job["exit_code"]:
        text += f" with exit status {job['exit_code']}"
    if job["error"]:
        text += f": {job['error']}" + (f" at {job['where']}" if job["where"] else "")
    return f"whyidle: {job['name'] or 'the job'} {text}."


def _verdict(report: Report, style: Style) -> list[str]:
    lines = in_full(report["verdict"], style)
    lines += paragraph("Also: ", other_findings(report))
    hardware = report.get("hardware")
    return lines + paragraph("A faster GPU? ", hardware["answer"] if hardware else "")


def _whose(report: Report) -> str | None:
    if len(report["ranks"]) < 2:
        return None
    own = (rank["rank"] for rank in report["ranks"] if rank["steps"] == report["steps"])
    if report.get("distributed") and (rank := next(own, None)) is not None:
        return f"on rank {rank}"
    return f"one of {len(report['ranks'])} processes"


def _steps(steps: Steps, whose: str | None, style: Style) -> list[str]:
    if not steps["count"]:
        return []
    facts = [f"{count(steps['count'], 'step')} ({steps['warmup_count']:,} warm-up)"]
    facts += [f"{number(rate)} {unit}/s" for unit, rate in _rates(steps) if rate is not None]
    facts += [whose] if whose else []
    facts += [f"{steps['clock']} clock"] if steps["clock"] else []
    lines = paragraph("", ", ".join(facts))
    mean_ms = steps["time_ms"]["mean"]
    if not mean_ms:
        return lines
    times_ms = cast(dict[str, float | None], steps["time_ms"])
    times = (f"{name} {number(ms)}" for name in Times.__annotations__ if (ms := times_ms[name]))
    lines.append(f"Step time in ms: {', '.join(times)}")
    for name in PHASES:
        if (time_ms := steps["phases_ms"].get(name)) is not None:
            lines.append(style.phase_row(name, milliseconds(time_ms), time_ms / mean_ms))
    return lines


def _rates(steps: Steps) -> list[tuple[str, float | None]]:
    return [("samples", steps["samples_per_s"]), ("tokens", steps["tokens_per_s"])]


def _gaps(report: Report) -> list[str]:
    names = dict.fromkeys(gap["what"] for gap in report["not_measured"])
    return paragraph("Not measured: ", "; ".join(names))
