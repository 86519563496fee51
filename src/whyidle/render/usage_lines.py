"""Sums up what a run used, in one line each: time, ranks, GPUs, host and money."""

from __future__ import annotations

from statistics import fmean

from whyidle.model.summary import (
    MIN_ACTIVE_SHARE,
    GpuReadings,
    HostReadings,
    Report,
    RunCost,
    Stages,
    working_util_pct,
)
from whyidle.render.figures import known
from whyidle.units import GIB, cores_text, count, duration, memory_text, money, number


def cost_text(cost: RunCost | None) -> str:
    if cost is None:
        return ""
    if cost["total"] is None or cost["hours"] is None:
        return "unknown, since nothing tells how long this took"
    gpus = count(cost["gpu_count"], "GPU")
    facts = [f"{money(cost['total'])} for {duration(cost['hours'] * 3600)} on {gpus}"]
    if cost["idle"] is not None:
        facts.append(f"{money(cost['idle'])} of it idle")
    if cost["hours_at_90_pct"] and cost["hours_at_90_pct"] < cost["hours"]:
        facts.append(f"at 90% busy it takes {duration(cost['hours_at_90_pct'] * 3600)}")
    if cost["per_million_tokens"]:
        facts.append(f"{money(cost['per_million_tokens'])} a million tokens")
    elif cost["per_million_samples"]:
        facts.append(f"{money(cost['per_million_samples'])} a million samples")
    if cost["energy_kwh"]:
        facts.append(f"{money(cost['energy_kwh'])} kWh")
    return "; ".join(facts)


def ranks_text(report: Report) -> str:
    job = report["distributed"]
    if not job:
        return ""
    text = f"{job['world_size'] - len(job['missing_ranks']):,}"
    if job["missing_ranks"]:
        text += f" of {job['world_size']:,}"
    if job["hosts"] > 1:
        text += f" on {job['hosts']:,} hosts"
    times_ms = {
        "own work": known(rank["own_ms"] for rank in report["ranks"]),
        "waiting": known(rank["waiting_ms"] for rank in report["ranks"]),
        "communication": known(rank["communication_ms"] for rank in report["ranks"]),
    }
    facts = [
        f"{label} {_range_text(number(min(values)), number(max(values)))}"
        for label, values in times_ms.items()
        if values
    ]
    if facts:
        text += f"; in ms, {', '.join(facts)}"
    return text


def _range_text(lowest: str, highest: str) -> str:
    if lowest == highest:
        return highest
    return f"{lowest}-{highest}"


def stages_text(stages: Stages) -> str:
    times_s = {
        "start-up": stages["startup"],
        "warm-up": stages["warmup"],
        "steady": stages["steady"],
        "shutdown": stages["shutdown"],
    }
    text = ", ".join(
        f"{name} {duration(time_s)}" for name, time_s in times_s.items() if time_s is not None
    )
    if text and stages["compile"]:
        text += f"; {duration(stages['compile'])} in all went to compiling"
    return text


def gpus_text(gpus: list[GpuReadings]) -> str:
    if not gpus:
        return "no readings"
    util_pct = known(map(working_util_pct, gpus))
    sm_active_pct = known(gpu["sm_active_pct_mean"] for gpu in gpus)
    used_bytes = known(gpu["memory_used_bytes_max"] for gpu in gpus)
    total_bytes = known(gpu["memory_total_bytes"] for gpu in gpus)
    power_w = known(gpu["active_power_w_mean"] or gpu["power_w_mean"] for gpu in gpus)
    temperature_c = known(gpu["temperature_c_max"] for gpu in gpus)
    clock_mhz = known(gpu["sm_clock_mhz_mean"] for gpu in gpus)

    name = (gpus[0]["name"] or "unnamed").removeprefix("NVIDIA ")
    if len(gpus) > 1:
        name = f"{len(gpus)} x {name}"
    facts = [name]
    if any(map(_was_mostly_idle, gpus)):
        overall_pct = known(gpu["util_pct_mean"] for gpu in gpus)
        facts.append(
            f"{_pct_range_text(overall_pct)} busy; while active, {_pct_range_text(util_pct)} busy"
        )
    elif util_pct:
        facts.append(f"{_pct_range_text(util_pct)} busy")
    if sm_active_pct:
        facts.append(f"SMs {fmean(sm_active_pct):.0f}% active")
    if used_bytes and total_bytes:
        facts.append(memory_text(max(used_bytes), max(total_bytes)))
    if power_w:
        facts.append(f"{fmean(power_w):.0f} W")
    if temperature_c:
        facts.append(f"{max(temperature_c):.0f} C")
    if clock_mhz:
        facts.append(f"{fmean(clock_mhz):.0f} MHz")
    return ", ".join(facts)


def _was_mostly_idle(gpu: GpuReadings) -> bool:
    """Return whether the idle head and tail fill most of a log. A run has its steady state."""
    overall_pct = gpu["util_pct_mean"]
    if overall_pct is None or gpu["steady_util_pct_mean"] is not None:
        return False
    return overall_pct < MIN_ACTIVE_SHARE * (gpu["active_util_pct_mean"] or 0)


def _pct_range_text(values_pct: list[float]) -> str:
    return _range_text(f"{min(values_pct):.0f}", f"{max(values_pct):.0f}") + "%"


def host_text(host: HostReadings | None) -> str:
    if host is None:
        return "no readings"
    facts = []
    if host["job_cores_mean"] is not None and host["usable_cores"]:
        cores = cores_text(host["usable_cores"])
        facts.append(f"the job used {host['job_cores_mean']:.1f} of {cores}")
    elif host["cpu_pct_mean"] is not None:
        facts.append(f"CPU {host['cpu_pct_mean']:.0f}% busy")
    used_bytes = host["ram_used_bytes_max"]
    total_bytes = host["ram_total_bytes"]
    if used_bytes is not None and total_bytes:
        facts.append(f"RAM {used_bytes / GIB:.1f} of {total_bytes / GIB:.0f} GiB")
    # These two are nearly always 0, and would cost the report a line.
    if round((host["disk_read_bytes_per_s"] or 0) / 1e6):
        facts.append(f"disk reads {(host['disk_read_bytes_per_s'] or 0) / 1e6:.0f} MB/s")
    if round(host["io_wait_pct_mean"] or 0):
        facts.append(f"I/O wait {host['io_wait_pct_mean']:.0f}%")
    return ", ".join(facts)
