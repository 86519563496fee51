"""Brings a summary's readings up to date, from only those that were taken since it was made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from whyidle.analysis.machine import readings
from whyidle.analysis.machine.gpu_health import active_stretch, busy_pct
from whyidle.analysis.series import Window, last_of
from whyidle.model.arrays import Mask
from whyidle.model.readings import Gpu, Series
from whyidle.model.summary import GpuReadings, HostReadings

_OVER_ALL_READINGS = ("util_pct_mean", "power_w_mean")
_HIGHEST_ENDINGS = ("_max", "_total_bytes", "power_limit_w")


@dataclass(frozen=True)
class Covered:
    """Which readings a summary was made from, and how much time each of its means is over."""

    until_unix_s: float
    energy_j: float | None  # The counter's last value.
    all_s: float
    active_s: float
    steady_s: float
    steady_until_unix_s: float


def covered_by(series: Series, steady: Window) -> Covered:
    first_unix_s, last_unix_s = steady or (0, 0)
    return Covered(
        until_unix_s=float(series.unix_s.max()),
        energy_j=last_of(series, "energy_j"),
        all_s=_time_s(series, True),
        active_s=_time_s(series, active_stretch(series)),
        steady_s=_time_s(series, (series.unix_s > first_unix_s) & (series.unix_s <= last_unix_s)),
        steady_until_unix_s=last_unix_s,
    )


def gpu_so_far(old: GpuReadings, before: Covered, gpu: Gpu, steady_for_s: float) -> GpuReadings:
    """`steady_for_s` is how much longer the steady state has lasted since."""
    series = _since(gpu.series, before)
    if series is None:
        return old
    steady = _steady_since(before, steady_for_s)
    new = readings.readings_of(replace(gpu, series=series), old["used_by_job"], steady)
    since = covered_by(series, steady)
    if not (busy_pct(series) > 0).any() and old["active_util_pct_mean"]:  # An idle tail.
        since = replace(since, active_s=0)
    merged = _merged(old, new, before, since, "active_s")
    if before.energy_j is not None and since.energy_j is not None:
        # The counter starts again when the driver does.
        used_j = max(since.energy_j - before.energy_j, new["energy_j"] or 0)
        merged["energy_j"] = (old["energy_j"] or 0) + used_j
    return cast(GpuReadings, merged)


def host_so_far(
    old: HostReadings, before: Covered, host: Series, steady_for_s: float
) -> HostReadings:
    series = _since(host, before)
    if series is None:
        return old
    steady = _steady_since(before, steady_for_s)
    new = readings.host_readings(series, steady)
    return cast(HostReadings, _merged(old, new, before, covered_by(series, steady), "steady_s"))


def _merged(old: Any, new: Any, before: Covered, since: Covered, usual_time: str) -> dict[str, Any]:
    merged = {**old, "samples": old["samples"] + new["samples"]}
    for name, value in new.items():
        if value is None or old[name] is None:
            continue
        if name.endswith(_HIGHEST_ENDINGS):
            merged[name] = max(old[name], value)
        elif name.endswith(("_mean", "_per_s")):
            time = usual_time
            if name in _OVER_ALL_READINGS:
                time = "all_s"
            elif name.startswith("steady_"):
                time = "steady_s"
            weights_s = getattr(before, time), getattr(since, time)
            if all(weights_s):
                merged[name] = float(np.average([old[name], value], weights=weights_s))
    return merged


def _steady_since(before: Covered, steady_for_s: float) -> Window:
    return before.until_unix_s, before.steady_until_unix_s + steady_for_s


def _since(series: Series, before: Covered) -> Series | None:
    is_new = series.unix_s > before.until_unix_s
    if not is_new.any():
        return None
    columns = {name: column[is_new] for name, column in series.columns.items()}
    return Series(series.unix_s[is_new], columns)


def _time_s(series: Series, where: Mask | bool) -> float:
    return float(np.nan_to_num(series.column("period_s"), nan=1).sum(where=where))
