"""Estimates MFU from a card's tensor activity and its clock, where no FLOPs were counted.

This is NVIDIA's "overall FLOP utilization" (arXiv 2605.20799). It holds at any precision. It
includes recomputation and the padding of tiles, and misses products that use no tensor core.
"""

from __future__ import annotations

import re
from statistics import fmean

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.gpu_health import active_stretch
from whyidle.analysis.series import count_of, during, reading_counts
from whyidle.model.arrays import Mask
from whyidle.model.readings import Gpu

MIN_READINGS = 3
# Below this, the job's products are not on the tensor cores, and the figure says nothing of them.
MIN_MFU_PCT = 0.5
# The clock at which a card reaches its published peak: that peak over its SMs' FLOPs in a cycle.
# The driver's highest clock is another figure, 1,980 MHz on an H100. The first match stands.
_RATED_MHZ = {
    r"\bGB200\b": 2060,
    r"\bB200\b": 1860,
    r"\bH100 PCIe": 1620,
    r"\bH100 NVL": 1545,
    r"\bH200 NVL": 1545,
    r"\bH100\b|\bG?H200\b": 1830,
    r"\bA100\b": 1410,
    r"\bA10\b": 1695,
    r"\bA40\b": 1740,
    r"\bL40S\b": 2490,
    r"\bL4\b": 2040,
    r"\bV100-SXM": 1530,
    r"\bV100-PCIE": 1370,
    r"\bT4\b": 1590,
}


def estimate_mfu_pct(facts: Facts) -> float | None:
    """Return the mean over the job's GPUs, in a run's steady state or else a log's active time."""
    estimates = []
    for health in facts.gpu_healths:
        gpu = health.gpu
        window = facts.steady_windows.get(gpu.host or "", next(iter(facts.steady_windows.values())))
        estimates.append(_of_one_card(gpu, during(gpu.series, window)))
    if facts.log and not any(estimates):
        gpus = [health.gpu for health in facts.log.used]
        estimates = [_of_one_card(gpu, active_stretch(gpu.series)) for gpu in gpus]
    known = [estimate for estimate in estimates if estimate is not None]
    if not known or fmean(known) < MIN_MFU_PCT:
        return None
    return fmean(known)


def _of_one_card(gpu: Gpu, judged: Mask | None) -> float | None:
    name = gpu.name or ""
    rated_mhz = next((mhz for card, mhz in _RATED_MHZ.items() if re.search(card, name)), None)
    if rated_mhz is None or judged is None or "MIG" in name:
        return None
    # Reading by reading, since a card lowers its clock just when its tensor cores are busiest.
    products = gpu.series.column("tensor_active_pct") * gpu.series.column("sm_clock_mhz")
    known = judged & np.isfinite(products)
    if count_of(gpu.series, known) < MIN_READINGS:
        return None
    mean = np.average(products[known], weights=reading_counts(gpu.series)[known])
    return min(float(mean) / rated_mhz, 100.0)
