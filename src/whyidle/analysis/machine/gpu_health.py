"""Measures how busy a GPU was and whether it throttled, from live readings or from a log."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.series import count_of, max_of, mean_of, reading_counts
from whyidle.journal import readings
from whyidle.model.arrays import Floats, Mask
from whyidle.model.readings import Gpu, Monitor, Series

IDLE_PCT = readings.IDLE_PCT
BUSY_PCT = readings.BUSY_PCT
# Stray readings, as from a desktop or a look at the card, lie this far from the job's,
STRAY_AFTER_SAMPLES = 30
# and hold less than this share of all its utilization.
STRAY_UTIL_SHARE = 0.01
# With less of its peak memory taken, a card holds no job, and low readings are a desktop's.
NO_JOB_MEMORY_SHARE = 0.1

# NVIDIA's data-centre cards begin to slow down at 83 to 89 C, AMD's at 100 C or more, and most
# Jetsons at 95 to 99 C. A tracker has clocks only from NVIDIA's driver.
HOT_C: dict[Monitor, float] = {"nvidia": 83, "amd": 100, "jetson": 95, "tracker": 83}
AT_THE_LIMIT_SHARE = 0.95
# NVML's clock event reasons. Each cause has one bit for software and one for hardware.
THROTTLE_BITS = {"thermal": 0x20 | 0x40, "power": 0x4 | 0x80}
ANY_SLOWDOWN_BIT = 0x8  # It says only that the hardware stepped in.
POWER_BRAKE_BIT = 0x80
# Of the busy readings. A brief dip costs little.
MIN_THROTTLED_SHARE = 0.25


@dataclass(frozen=True)
class Throttle:
    """The busy readings in which heat or the power limit held a GPU's clock down."""

    cause: str
    share: float  # Of the busy readings.
    clock_mhz: float
    full_clock_mhz: float
    is_inferred: bool  # From the temperature or the power, for want of the driver's reasons.
    is_by_hardware: bool  # An emergency brake, and not the driver's usual keeping to the limit.
    temperature_c: float | None
    power_w: float | None


@dataclass(frozen=True)
class GpuHealth:
    """How busy one GPU was over some of its readings, and what held it back."""

    gpu: Gpu
    samples: int
    util_pct: float | None
    idle_share: float
    busy_share: float
    swings: int  # From busy to idle.
    throttle: Throttle | None
    # These are of the busy readings.
    power_w: float | None
    sm_active_pct: float | None
    link: tuple[float | None, float | None]  # The best PCIe generation and width.

    @property
    def name(self) -> str:
        return gpu_name(self.gpu)

    def highest(self, column: str) -> float | None:
        return max_of(self.gpu.series, column)

    @property
    def memory_share(self) -> float | None:
        """The most of its memory that was taken. Some tools give only a percentage."""
        used_bytes = self.highest("memory_used_bytes")
        total_bytes = self.highest("memory_total_bytes")
        if used_bytes and total_bytes:
            return used_bytes / total_bytes
        used_pct = self.highest("memory_used_pct")
        return used_pct and used_pct / 100


def gpu_name(gpu: Gpu) -> str:
    if gpu.host:
        return f"GPU {gpu.index} of {gpu.host}"
    return f"GPU {gpu.index}"


def busy_pct(series: Series) -> Floats:
    """Return utilization or, under MIG, where that is absent or a false 0, engine activity."""
    util = series.column("util_pct")
    engine = series.column("engine_active_pct")
    if (util > 0).any() or np.isnan(engine).all():
        return util
    return engine


def active_stretch(series: Series) -> Mask:
    """Return all readings but the idle head and tail, or all if the GPU never worked."""
    util = busy_pct(series)
    peak_bytes = max_of(series, "memory_used_bytes") or 0
    has_no_job = series.column("memory_used_bytes") < NO_JOB_MEMORY_SHARE * peak_bytes
    working = np.flatnonzero(util > BUSY_PCT * has_no_job)
    active = np.ones(len(util), dtype=bool)
    if 0 < len(working) < len(util):
        counts = reading_counts(series)
        numbers = counts.cumsum()
        between = numbers[working[1:]] - counts[working[1:]] - numbers[working[:-1]]
        groups = np.split(working, np.flatnonzero(between >= STRAY_AFTER_SAMPLES) + 1)
        work = util * counts
        least = STRAY_UTIL_SHARE * work[working].sum()
        groups = [rows for rows in groups if work[rows].sum() >= least] or groups
        active[: groups[0][0]] = False
        active[groups[-1][-1] + 1 :] = False
    return active


def measure_health(gpu: Gpu, judged: Mask) -> GpuHealth:
    """Return the GPU's health over the readings in `judged`."""
    util = busy_pct(gpu.series)
    series = Series(gpu.series.unix_s, {**gpu.series.columns, "util_pct": util})
    count = count_of(series, judged & ~np.isnan(util))
    idle = judged & (util <= IDLE_PCT)
    busy = judged & (util >= BUSY_PCT)
    return GpuHealth(
        gpu=gpu,
        samples=count,
        util_pct=mean_of(series, "util_pct", judged),
        idle_share=count_of(series, idle) / max(count, 1),
        busy_share=count_of(series, busy) / max(count, 1),
        swings=_swing_count(series, busy, idle),
        throttle=_throttle(series, busy, HOT_C[gpu.monitor]),
        power_w=mean_of(series, "power_w", busy),
        sm_active_pct=mean_of(series, "sm_active_pct", busy),
        link=(max_of(series, "pcie_generation", busy), max_of(series, "pcie_lanes", busy)),
    )


def _swing_count(series: Series, busy: Mask, idle: Mask) -> int:
    """Return how often a busy reading is followed by an idle one, with none of either between."""
    is_busy = busy[busy | idle]
    falls = is_busy[:-1] & ~is_busy[1:]
    if readings.FALLS not in series.columns:
        return int(np.count_nonzero(falls))
    counted = series.column(readings.FALLS)[busy | idle][1:]  # Before they were merged.
    return int(np.where(np.isnan(counted), falls, counted).sum())


def _throttle(series: Series, busy: Mask, hot_c: float) -> Throttle | None:
    clock_mhz = series.column("sm_clock_mhz")
    full_mhz = max_of(series, "max_sm_clock_mhz") or max_of(series, "sm_clock_mhz")
    if not full_mhz:
        return None
    lowered = busy & (clock_mhz < readings.LOWERED_SHARE * full_mhz)
    if not lowered.any():
        return None
    reasons = series.column("clock_reasons")
    is_hot = series.column("temperature_c") >= hot_c
    is_capped = series.column("power_w") >= AT_THE_LIMIT_SHARE * series.column("power_limit_w")
    has_reasons = ~np.isnan(reasons)
    bits = np.nan_to_num(reasons).astype(np.int64)
    slowed = bits & ANY_SLOWDOWN_BIT > 0
    thermal = np.where(
        has_reasons, (bits & THROTTLE_BITS["thermal"] > 0) | (slowed & is_hot), is_hot
    )
    power = (
        np.where(has_reasons, (bits & THROTTLE_BITS["power"] > 0) | slowed, is_capped) & ~thermal
    )
    cause, throttled = max(
        (("thermal", lowered & thermal), ("power", lowered & power)),
        key=lambda pair: count_of(series, pair[1]),
    )
    busy_count = count_of(series, busy)
    # It is the graver of the two.
    if count_of(series, lowered & thermal) >= MIN_THROTTLED_SHARE * busy_count:
        cause = "thermal"
        throttled = lowered & thermal
    if not throttled.any():
        return None
    braked = throttled & (bits & (ANY_SLOWDOWN_BIT | POWER_BRAKE_BIT) > 0)
    return Throttle(
        cause=cause,
        share=count_of(series, throttled) / busy_count,
        clock_mhz=max(mean_of(series, "sm_clock_mhz", throttled) or 0, 1),
        full_clock_mhz=full_mhz,
        is_inferred=not has_reasons[throttled].any(),
        is_by_hardware=2 * count_of(series, braked) > count_of(series, throttled),
        temperature_c=mean_of(series, "temperature_c", throttled),
        power_w=mean_of(series, "power_w", throttled),
    )
