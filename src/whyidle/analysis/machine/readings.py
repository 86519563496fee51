"""Picks a job's GPUs, and sums up their readings and the host's for the summary."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

import numpy as np

from whyidle.analysis.machine.gpu_health import active_stretch
from whyidle.analysis.series import Window, count_of, during, max_of, mean_of
from whyidle.model.log import Log
from whyidle.model.process import Process
from whyidle.model.readings import Gpu, Series
from whyidle.model.run import Node, Run
from whyidle.model.summary import GpuReadings, HostReadings

IDLE_UTIL_PCT = 0


def gpu_readings(run: Run, steady: Window) -> list[GpuReadings]:
    """Return the readings of the GPUs that the job named by UUID, or else of all it could see."""
    named = {_bare_uuid(uuid) for process in run.processes for uuid in process.gpu_uuids}
    used = [gpu for gpu in run.gpus if gpu.uuid and _bare_uuid(gpu.uuid) in named]
    if used:
        return [readings_of(gpu, True, steady) for gpu in used]
    recorded = [process for process in run.processes if process.has_marks or process.attachment]
    visible = [process.visible_gpus for process in recorded] or [run.visible_gpus]
    is_used = None  # Unknown, unless the job was seen to run on the CPU.
    if recorded and not any(process.device for process in run.processes):
        is_used = False
    return [
        readings_of(gpu, is_used, steady)
        for gpu in run.gpus
        if any(_is_visible(gpu, run.gpus, setting) is not False for setting in visible)
    ]


def all_gpu_readings(run: Run, steady: dict[str, Window]) -> list[GpuReadings]:
    """Return the readings on every node. `steady` has each host's window, on its own clock."""
    if not run.nodes:
        return gpu_readings(run, next(iter(steady.values()), None))
    by_node = run.map(lambda host: gpu_readings(run.on(host), steady.get(host)), list(run.nodes))
    return [
        {**readings, "host": host}
        for host, on_the_node in zip(run.nodes, by_node, strict=True)
        for readings in on_the_node
    ]


def gpus_of(node: Node | Run, process: Process) -> list[Gpu]:
    """Return the GPUs that this process named by UUID."""
    cards = {_bare_uuid(gpu.uuid): gpu for gpu in node.gpus if gpu.uuid}
    return [cards[uuid] for uuid in map(_bare_uuid, process.gpu_uuids) if uuid in cards]


def spare_gpus(run: Run, used: list[GpuReadings]) -> list[int]:
    """Return the indices of the cards that the job could see, did not use, and found idle."""
    if not used or not used[0]["used_by_job"]:
        return []
    # A setting that seems to hide a process's own card counts the cards in another order.
    settings = [
        process.visible_gpus
        for process in run.processes
        if process.has_marks
        and all(_is_visible(gpu, run.gpus, process.visible_gpus) for gpu in gpus_of(run, process))
    ]
    return [
        gpu.index
        for gpu in run.gpus
        if gpu.index not in {readings["index"] for readings in used}
        and any(_is_visible(gpu, run.gpus, setting) for setting in settings)
        and max_of(gpu.series, "util_pct") == IDLE_UTIL_PCT
    ]


def without_others_gpus(logs: list[Log], run: Run) -> list[Log]:
    """Return the logs less the cards that, by their UUIDs, are busy with some other job."""
    named = {_bare_uuid(uuid) for process in run.processes for uuid in process.gpu_uuids}

    def is_named(gpu: Gpu) -> bool:
        return _bare_uuid(gpu.uuid or "") in named

    def is_another_s(gpu: Gpu) -> bool:
        return bool(gpu.uuid and not is_named(gpu) and max_of(gpu.series, "util_pct"))

    if not any(is_named(gpu) for log in logs for gpu in log.gpus):
        return logs
    return [replace(log, gpus=[gpu for gpu in log.gpus if not is_another_s(gpu)]) for log in logs]


def _bare_uuid(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _is_visible(gpu: Gpu, all_gpus: list[Gpu], setting: str | None) -> bool | None:
    """Return whether a value of CUDA_VISIBLE_DEVICES includes this card, or None if it may.

    Its numbers are CUDA's. That skips the cards which the job may not open and puts the fastest
    first, so it keeps NVML's order only among cards of one model.
    """
    if setting is None or "MIG-" in setting:  # An instance's id does not tell its card.
        return True
    entries = [entry.strip() for entry in setting.split(",")]
    if any(entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry) for entry in entries):
        return True
    numbers = {int(entry) for entry in entries if entry.isdecimal()}
    if numbers.issuperset(range(len(all_gpus))):
        return True
    if numbers and len({other.name for other in all_gpus}) > 1:
        return None
    return sum(other.index < gpu.index for other in all_gpus) in numbers


def readings_of(gpu: Gpu, used: bool | None, steady: Window) -> GpuReadings:
    series = gpu.series
    active = active_stretch(series)
    steady_mean_pct = None
    in_steady = during(series, steady)
    if in_steady is not None:
        steady_mean_pct = mean_of(series, "util_pct", in_steady)
    return GpuReadings(
        index=gpu.index,
        host=gpu.host,
        uuid=gpu.uuid,
        name=gpu.name,
        used_by_job=used,
        samples=count_of(series),
        util_pct_mean=mean_of(series, "util_pct"),
        active_util_pct_mean=mean_of(series, "util_pct", active),
        steady_util_pct_mean=steady_mean_pct,
        memory_used_bytes_max=max_of(series, "memory_used_bytes"),
        memory_total_bytes=max_of(series, "memory_total_bytes"),
        power_w_mean=mean_of(series, "power_w"),
        active_power_w_mean=mean_of(series, "power_w", active),
        power_limit_w=max_of(series, "power_limit_w"),
        temperature_c_max=max_of(series, "temperature_c"),
        sm_clock_mhz_mean=mean_of(series, "sm_clock_mhz", active),
        memory_clock_mhz_mean=mean_of(series, "memory_clock_mhz", active),
        energy_j=_energy_used_j(series),
        engine_active_pct_mean=mean_of(series, "engine_active_pct", active),
        sm_active_pct_mean=mean_of(series, "sm_active_pct", active),
        tensor_active_pct_mean=mean_of(series, "tensor_active_pct", active),
        dram_active_pct_mean=mean_of(series, "dram_active_pct", active),
    )


def _energy_used_j(series: Series) -> float | None:
    energy_j = series.column("energy_j")
    # The counter starts again when the driver does.
    used_j = np.maximum(np.diff(energy_j[~np.isnan(energy_j)]), 0)
    if not len(used_j):
        return None
    return float(used_j.sum())


def steady_util_pct(gpus: list[GpuReadings]) -> float | None:
    """Return the mean of the job's cards or, where those are unknown, the busiest that it saw."""
    utils_pct = [gpu["steady_util_pct_mean"] for gpu in gpus]
    known_pct = [util_pct for util_pct in utils_pct if util_pct is not None]
    if not known_pct:
        return None
    if gpus[0]["used_by_job"]:
        return fmean(known_pct)
    return max(known_pct)


def host_readings(series: Series, steady: Window) -> HostReadings:
    in_steady = during(series, steady)
    return HostReadings(
        samples=count_of(series),
        usable_cores=max_of(series, "usable_cores"),
        job_cores_mean=mean_of(series, "job_cores", in_steady),
        cpu_pct_mean=mean_of(series, "cpu_pct", in_steady),
        io_wait_pct_mean=mean_of(series, "io_wait_pct", in_steady),
        ram_used_bytes_max=max_of(series, "ram_used_bytes"),
        ram_total_bytes=max_of(series, "ram_total_bytes"),
        disk_read_bytes_per_s=mean_of(series, "disk_read_bytes_per_s", in_steady),
        disk_write_bytes_per_s=mean_of(series, "disk_write_bytes_per_s", in_steady),
    )
