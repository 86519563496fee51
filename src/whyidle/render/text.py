"""The report on one screen."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean
from typing import cast

from whyidle.model.report import (
    PHASES,
    Bill,
    Finding,
    GpuReadings,
    HostReadings,
    Report,
    Stages,
    Steps,
    Times,
    working_util_pct,
)
from whyidle.render import files
from whyidle.render.serving import serving_lines, setup_text
from whyidle.render.style import WIDTH, Style, paragraph, title
from whyidle.units import count, duration, milliseconds, money, number, ranks

SCREEN_LINES = 23  # One is left for the prompt or the run folder's path.
GIB = 1 << 30


def render_text(report: Report, style: Style, with_findings: bool = True) -> str:
    is_a_run = _is_a_run(report)
    lead = [paragraph("", title_line(report)), _verdict(report, style) if with_findings else []]
    stages = paragraph("Time: ", _stages(report["stages_s"]) if is_a_run else "")
    if serving := report["serving"]:
        lead.append(serving_lines(serving, style))
        stages = paragraph("Set-up: ", setup_text(serving["setup_s"] or {}))
    else:
        lead.append(_steps(report["steps"], _whose(report), style))
    host = paragraph("Host: ", _host(report["host"]) if is_a_run or report["host"] else "")
    gpus = paragraph("GPU:  ", _gpus(report["gpus"]) if is_a_run or report["gpus"] else "")
    idle, work = [], []
    if report["trace"] and (device := files.judged(report["trace"])):
        idle = files.idle_lines(report["trace"], device)
        work = [files.kernel_line(device), *files.top_kernels(device), files.copy_lines(device)]
    cost = paragraph("Cost: ", _cost(report["cost"]))
    context = [
        paragraph("Ranks: ", _ranks(report)),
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


def _is_a_run(report: Report) -> bool:
    return bool(report["job"]["name"] or not report.get("inputs"))


def title_line(report: Report) -> str:
    return _ending(report) if _is_a_run(report) else files.inputs_line(report["inputs"])


def context_of(report: Report) -> list[tuple[str, str]]:
    hardware = report.get("hardware")
    texts = {
        "Time": _stages(report["stages_s"]),
        "Ranks": _ranks(report),
        "GPU": _gpus(report["gpus"]) if report["gpus"] else "",
        "Host": _host(report["host"]) if report["host"] else "",
        "Cost": _cost(report["cost"]),
        "A faster GPU?": hardware["answer"] if hardware else "",
    }
    return [(name, text) for name, text in texts.items() if text]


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


def render_finding(found: Finding, style: Style) -> str:
    return "\n".join(in_full(found, style)) + "\n"


def blamed_ranks(found: Finding) -> str:
    blamed = found.get("ranks") or ([] if found["rank"] is None else [found["rank"]])
    return f" on {ranks(blamed)}" if blamed else ""


def headline_of(found: Finding) -> str:
    return f"{title(found['kind'])}{blamed_ranks(found)}: {found['headline']}"


def in_full(verdict: Finding, style: Style, width: int = WIDTH) -> list[str]:
    name = title(verdict["kind"])
    lines = paragraph("", headline_of(verdict), width)
    lines[0] = lines[0].replace(name, style.paint(name, verdict["severity"]), 1)
    lines += paragraph("Why:  ", verdict["evidence"], width)
    if verdict["where"] and verdict["where"] not in verdict["evidence"] + verdict["fix"]:
        lines += paragraph("At:   ", verdict["where"], width)
    lines += paragraph("Fix:  ", verdict["fix"], width)
    return lines + paragraph("Gain: ", _gain(verdict), width)


def _verdict(report: Report, style: Style) -> list[str]:
    lines = in_full(report["verdict"], style)
    lines += paragraph("Also: ", other_findings(report))
    hardware = report.get("hardware")
    return lines + paragraph("A faster GPU? ", hardware["answer"] if hardware else "")


def other_findings(report: Report) -> str:
    return "; ".join(
        _in_brief(found)
        for found in report["findings"][1:]
        if found.get("ranks") or not 0 < (found["speedup"] or 0) < 1.05
    )


def facts_of(found: Finding) -> dict[str, str]:
    facts = {"Why": found["evidence"], "At": found["where"], "Fix": found["fix"]}
    return {name: text for name, text in {**facts, "Gain": _gain(found)}.items() if text}


def _gain(found: Finding) -> str:
    bounds, saved_s = found.get("speedup_range"), found.get("saved_s")
    if not found["speedup"]:
        return f"up to {bounds[-1]:.1f}x" if bounds else ""
    text = f"about {found['speedup']:.1f}x"
    text += f" ({bounds[0]:.1f}x to {bounds[-1]:.1f}x)" if bounds else ""
    text += f", saving {duration(saved_s)} of this run" if saved_s else ""
    return text + (f", worth {money(saved)}" if (saved := found.get("saved_cost")) else "")


def _cost(bill: Bill | None) -> str:
    if bill is None:
        return ""
    if bill["total"] is None or bill["hours"] is None:
        return "unknown, since nothing tells how long this took"
    gpus = count(bill["gpu_count"], "GPU")
    facts = [f"{money(bill['total'])} for {duration(bill['hours'] * 3600)} on {gpus}"]
    facts += [] if bill["idle"] is None else [f"{money(bill['idle'])} of it idle"]
    if (hours := bill["hours_at_90_pct"]) and hours < bill["hours"]:
        facts.append(f"at 90% busy it takes {duration(hours * 3600)}")
    if each := bill["per_million_tokens"] or bill["per_million_samples"]:
        facts.append(
            f"{money(each)} a million {'tokens' if bill['per_million_tokens'] else 'samples'}"
        )
    return "; ".join(facts + ([f"{money(bill['energy_kwh'])} kWh"] if bill["energy_kwh"] else []))


def _in_brief(found: Finding) -> str:
    gain = found["speedup"] and f"{found['speedup']:.1f}x"
    facts = found.get("ranks") and ranks(found["ranks"] or ()), found["cause"], found["where"], gain
    details = ", ".join(str(fact) for fact in facts if fact)
    return title(found["kind"]) + (f" ({details})" if details else "")


def _whose(report: Report) -> str | None:
    if len(report["ranks"]) < 2:
        return None
    own = (rank["rank"] for rank in report["ranks"] if rank["steps"] == report["steps"])
    if report.get("distributed") and (rank := next(own, None)) is not None:
        return f"on rank {rank}"
    return f"one of {len(report['ranks'])} processes"


def _ranks(report: Report) -> str:
    job = report.get("distributed")
    if not job:
        return ""
    recorded = job["world_size"] - len(job["missing_ranks"])
    text = f"{recorded:,}" + (f" of {job['world_size']:,}" if job["missing_ranks"] else "")
    text += f" on {job['hosts']:,} hosts" if job["hosts"] > 1 else ""
    facts = []
    for label, name in (
        ("own work", "own_ms"),
        ("waiting", "waiting_ms"),
        ("comm", "communication_ms"),
    ):
        times_ms = _known(cast(dict[str, float], rank).get(name) for rank in report["ranks"])
        if times_ms:
            ends = dict.fromkeys(map(number, (min(times_ms), max(times_ms))))
            facts.append(f"{label} {'-'.join(ends)}")
    return text + (f"; in ms, {', '.join(facts)}" if facts else "")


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


def _stages(stages: Stages) -> str:
    named = (
        ("start-up", stages["startup"]),
        ("warm-up", stages["warmup"]),
        ("steady", stages["steady"]),
        ("shutdown", stages["shutdown"]),
    )
    text = ", ".join(f"{name} {duration(time_s)}" for name, time_s in named if time_s is not None)
    if text and stages["compile"]:
        text += f"; {duration(stages['compile'])} in all went to compiling"
    return text


def _gpus(gpus: list[GpuReadings]) -> str:
    if not gpus:
        return "no readings"
    utils = _known(map(working_util_pct, gpus))
    used = _known(gpu["memory_used_bytes_max"] for gpu in gpus)
    total = _known(gpu["memory_total_bytes"] for gpu in gpus)
    power = _known(gpu.get("active_power_w_mean") or gpu["power_w_mean"] for gpu in gpus)
    heat = _known(gpu["temperature_c_max"] for gpu in gpus)
    clock = _known(gpu["sm_clock_mhz_mean"] for gpu in gpus)
    activity = _known(gpu.get("sm_active_pct_mean") for gpu in gpus)

    name = (gpus[0]["name"] or "unnamed").removeprefix("NVIDIA ")
    facts = [name if len(gpus) == 1 else f"{len(gpus)} x {name}"]
    if utils:
        spread = f"{min(utils):.0f}-" if round(min(utils)) != round(max(utils)) else ""
        facts.append(f"{spread}{max(utils):.0f}% busy")
    facts += [f"SMs {fmean(activity):.0f}% active"] if activity else []
    facts += [f"{max(used) / GIB:.1f}/{max(total) / GIB:.0f} GiB"] if used and total else []
    facts += [f"{fmean(power):.0f} W"] if power else []
    facts += [f"{max(heat):.0f} C"] if heat else []
    facts += [f"{fmean(clock):.0f} MHz"] if clock else []
    return ", ".join(facts)


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _host(host: HostReadings | None) -> str:
    if host is None:
        return "no readings"
    facts = []
    if host["job_cores_mean"] is not None and host["usable_cores"]:
        facts.append(f"{host['job_cores_mean']:.1f}/{host['usable_cores']:.3g} cores")
    elif host["cpu_pct_mean"] is not None:
        facts.append(f"CPU {host['cpu_pct_mean']:.0f}% busy")
    if host["ram_used_bytes_max"] is not None and host["ram_total_bytes"]:
        used, total = host["ram_used_bytes_max"] / GIB, host["ram_total_bytes"] / GIB
        facts.append(f"{used:.1f}/{total:.0f} GiB RAM")
    if host["disk_read_bytes_per_s"] is not None:
        facts.append(f"disk reads {host['disk_read_bytes_per_s'] / 1e6:.0f} MB/s")
    if host["io_wait_pct_mean"] is not None:
        facts.append(f"I/O wait {host['io_wait_pct_mean']:.0f}%")
    return ", ".join(facts)


def _gaps(report: Report) -> list[str]:
    names = dict.fromkeys(gap["what"] for gap in report["not_measured"])
    return paragraph("Not measured: ", "; ".join(names))
