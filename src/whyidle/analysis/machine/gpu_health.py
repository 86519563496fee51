"""How a GPU fared over a stretch of its readings, whether sampled live or read from a log."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import max_of, mean_of
from whyidle.model.run import Floats, Gpu, Mask, Series

IDLE_PCT, BUSY_PCT = 20, 70
# Stray readings, as from a desktop or a look at the card, lie this far from the job's,
STRAY_AFTER_SAMPLES = 30
# and hold less than this share of all its utilization.
STRAY_SHARE = 0.01
# With less of its peak memory taken, a card holds no job, and low readings are a desktop's.
NO_JOB_MEMORY_SHARE = 0.1

# A GeForce runs at 0.88 of its highest clock with nothing holding it down.
LOWERED_SHARE = 0.85
# Data-centre cards begin to slow down at 83 to 89 C.
HOT_C = 83
AT_THE_LIMIT_SHARE = 0.95
# NVML's bits, in software and in hardware. The last says only that the hardware stepped in.
REASONS, ANY_SLOWDOWN = {"thermal": 0x20 | 0x40, "power": 0x4 | 0x80}, 0x8


@dataclass(frozen=True)
class Throttle:
    cause: str
    share: float  # Of the busy readings.
    clock_mhz: float
    full_clock_mhz: float
    is_inferred: bool  # From the temperature or the power, for want of the driver's reasons.
    temperature_c: float | None
    power_w: float | None


@dataclass(frozen=True)
class GpuHealth:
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
        if self.gpu.host:
            return f"GPU {self.gpu.index} of {self.gpu.host}"
        return f"GPU {self.gpu.index}"

    def highest(self, column: str) -> float | None:
        return max_of(self.gpu.series, column)


def busy_pct(series: Series) -> Floats:
    """Under MIG, utilization is absent or a false zero, and the engine's activity stands in."""
    util, engine = series.column("util_pct"), series.column("engine_active_pct")
    return engine if not (util > 0).any() and not np.isnan(engine).all() else util


def active_stretch(series: Series) -> Mask:
    """All but the idle head and tail. It is everything if the GPU never worked."""
    util = busy_pct(series)
    peak_bytes = max_of(series, "memory_used_bytes") or 0
    has_no_job = series.column("memory_used_bytes") < NO_JOB_MEMORY_SHARE * peak_bytes
    working, active = np.flatnonzero(util > BUSY_PCT * has_no_job), np.ones(len(util), dtype=bool)
    if len(working):
        groups = np.split(working, np.flatnonzero(np.diff(working) > STRAY_AFTER_SAMPLES) + 1)
        least = STRAY_SHARE * util[working].sum()
        groups = [rows for rows in groups if util[rows].sum() >= least] or groups
        active[: groups[0][0]] = active[groups[-1][-1] + 1 :] = False
    return active


def measure_health(gpu: Gpu, judged: Mask) -> GpuHealth:
    util = busy_pct(gpu.series)
    series = Series(gpu.series.unix_s, {**gpu.series.columns, "util_pct": util})
    known = util[judged & ~np.isnan(util)]
    extremes = known[(known <= IDLE_PCT) | (known >= BUSY_PCT)] >= BUSY_PCT
    busy = judged & (util >= BUSY_PCT)
    return GpuHealth(
        gpu=gpu,
        samples=len(known),
        util_pct=mean_of(series, "util_pct", judged),
        idle_share=np.count_nonzero(~extremes) / max(len(known), 1),
        busy_share=np.count_nonzero(extremes) / max(len(known), 1),
        swings=int(np.count_nonzero(extremes[:-1] & ~extremes[1:])),
        throttle=_throttle(series, busy),
        power_w=mean_of(series, "power_w", busy),
        sm_active_pct=mean_of(series, "sm_active_pct", busy),
        link=(max_of(series, "pcie_generation", busy), max_of(series, "pcie_lanes", busy)),
    )


def _throttle(series: Series, busy: Mask) -> Throttle | None:
    clock_mhz, reasons = series.column("sm_clock_mhz"), series.column("clock_reasons")
    full_mhz = max_of(series, "max_sm_clock_mhz") or max_of(series, "sm_clock_mhz")
    if not full_mhz or not busy.any():
        return None
    is_hot = series.column("temperature_c") >= HOT_C
    is_capped = series.column("power_w") >= AT_THE_LIMIT_SHARE * series.column("power_limit_w")
    is_told, bits = ~np.isnan(reasons), np.nan_to_num(reasons).astype(np.int64)
    slowed = bits & ANY_SLOWDOWN > 0
    thermal = np.where(is_told, (bits & REASONS["thermal"] > 0) | (slowed & is_hot), is_hot)
    power = np.where(is_told, (bits & REASONS["power"] > 0) | slowed, is_capped) & ~thermal
    lowered = busy & (clock_mhz < LOWERED_SHARE * full_mhz)
    cause, held = max(
        (("thermal", lowered & thermal), ("power", lowered & power)), key=lambda pair: pair[1].sum()
    )
    if not held.any():
        return None
    return Throttle(
        cause=cause,
        share=np.count_nonzero(held) / np.count_nonzero(busy),
        clock_mhz=max(mean_of(series, "sm_clock_mhz", held) or 0, 1),
        full_clock_mhz=full_mhz,
        is_inferred=not is_told[held].any(),
        temperature_c=mean_of(series, "temperature_c", held),
        power_w=mean_of(series, "power_w", held),
    )
