"""Sums up the GPU and host readings."""

from __future__ import annotations

import numpy as np

from whyidle.model.report import GpuReadings, HostReadings
from whyidle.model.run import Floats, Gpu, Mask, Run, Series

Window = tuple[float, float] | None  # The steady state, in Unix time.

IDLE_UTIL_PCT = 0
FEWEST_SAMPLES = 3


def gpu_readings(run: Run, steady: Window) -> list[GpuReadings]:
    """The GPUs that the job named by UUID; failing that, all that it could see."""
    named = {_bare(uuid) for process in run.processes for uuid in process.gpu_uuids}
    used = [gpu for gpu in run.gpus if gpu.uuid and _bare(gpu.uuid) in named]
    if used:
        return [_readings(gpu, True, steady) for gpu in used]
    visible = [p.visible_gpus for p in run.processes if p.timelines] or [run.visible_gpus]
    on_cpu = any(p.timelines for p in run.processes) and not any(p.device for p in run.processes)
    return [
        _readings(gpu, False if on_cpu else None, steady)
        for gpu in run.gpus
        if any(_is_visible(gpu, setting) for setting in visible)
    ]


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _is_visible(gpu: Gpu, setting: str | None) -> bool:
    if setting is None or "MIG-" in setting:  # An instance's id does not tell its card.
        return True
    entries = [entry.strip() for entry in setting.split(",")]
    return str(gpu.index) in entries or any(
        entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry) for entry in entries
    )


def _readings(gpu: Gpu, used: bool | None, steady: Window) -> GpuReadings:
    series = gpu.series
    busy = np.flatnonzero(series.column("util_pct") > IDLE_UTIL_PCT)
    active = np.ones(len(series.unix_s), dtype=bool)
    if len(busy):
        active[: busy[0]] = active[busy[-1] + 1 :] = False
    in_steady = _during(series, steady)
    return GpuReadings(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        used_by_job=used,
        samples=len(series.unix_s),
        util_pct_mean=_mean(series, "util_pct"),
        active_util_pct_mean=_mean(series, "util_pct", active),
        steady_util_pct_mean=None if in_steady is None else _mean(series, "util_pct", in_steady),
        memory_used_bytes_max=_max(series, "memory_used_bytes"),
        memory_total_bytes=_max(series, "memory_total_bytes"),
        power_w_mean=_mean(series, "power_w"),
        power_limit_w=_max(series, "power_limit_w"),
        temperature_c_max=_max(series, "temperature_c"),
        sm_clock_mhz_mean=_mean(series, "sm_clock_mhz", active),
        memory_clock_mhz_mean=_mean(series, "memory_clock_mhz", active),
    )


def host_readings(series: Series, steady: Window) -> HostReadings:
    during = _during(series, steady)
    return HostReadings(
        samples=len(series.unix_s),
        usable_cores=_max(series, "usable_cores"),
        job_cores_mean=_mean(series, "job_cores", during),
        cpu_pct_mean=_mean(series, "cpu_pct", during),
        io_wait_pct_mean=_mean(series, "io_wait_pct", during),
        ram_used_bytes_max=_max(series, "ram_used_bytes"),
        ram_total_bytes=_max(series, "ram_total_bytes"),
        disk_read_bytes_per_s=_mean(series, "disk_read_bytes_per_s", during),
        disk_write_bytes_per_s=_mean(series, "disk_write_bytes_per_s", during),
    )


def _during(series: Series, window: Window) -> Mask | None:
    if window is None:
        return None
    inside = (series.unix_s > window[0]) & (series.unix_s <= window[1])
    return inside if np.count_nonzero(inside) >= FEWEST_SAMPLES else None


def _mean(series: Series, name: str, where: Mask | None = None) -> float | None:
    values = series.column(name)
    known = ~np.isnan(values) if where is None else ~np.isnan(values) & where
    if not known.any():
        return None
    return float(np.average(values[known], weights=_periods_s(series)[known]))


def _periods_s(series: Series) -> Floats:
    """Sampling slows down as a run goes on, so each sample counts for the time that it covers."""
    return np.nan_to_num(series.column("period_s"), nan=1.0)


def _max(series: Series, name: str) -> float | None:
    values = series.column(name)
    return None if np.isnan(values).all() else float(np.nanmax(values))
