"""One line each on a run's stages, ranks, GPUs, host and cost."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean
from typing import cast

from whyidle.model.summary import (
    GpuReadings,
    HostReadings,
    Report,
    RunCost,
    Stages,
    working_util_pct,
)
from whyidle.units import GIB, count, duration, money, number


def is_of_a_run(report: Report) -> bool:
    return bool(report["job"]["name"] or not report.get("inputs"))


def context_of(report: Report) -> list[tuple[str, str]]:
    hardware = report.get("hardware")
    texts = {
        "Time": stages_text(report["stages_s"]) if is_of_a_run(report) else "",
        "Ranks": ranks_text(report),
        "GPU": gpus_text(report["gpus"]) if report["gpus"] else "",
        "Host": host_text(report["host"]) if report["host"] else "",
        "Cost": cost_text(report["cost"]),
        "A faster GPU?": hardware["answer"] if hardware else "",
    }
    return [(name, text) for name, text in texts.items() if text]


def cost_text(bill: RunCost | None) -> str:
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


def ranks_text(report: Report) -> str:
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


def stages_text(stages: Stages) -> str:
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


def gpus_text(gpus: list[GpuReadings]) -> str:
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


def host_text(host: HostReadings | None) -> str:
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
