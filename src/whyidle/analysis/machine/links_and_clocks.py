"""Finds the slowest link between a job's GPUs, and measures how fast each one's clock runs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.machine.gpu_health import THROTTLE_BITS
from whyidle.analysis.series import Window, during, mean_of, reading_counts
from whyidle.model.readings import Gpu

# In one direction. NVLink's is that of Volta to Hopper; Blackwell's is twice as much.
NVLINK_BYTES_PER_S = 25e9
PCIE_3_LANE_BYTES_PER_S = 0.985e9


@dataclass(frozen=True)
class Link:
    """A connection between GPUs, with its nominal bandwidth where that is known."""

    name: str
    bytes_per_s: float | None
    is_pcie: bool = False


NETWORK = Link("the network", None)


@dataclass(frozen=True)
class Clocks:
    """A GPU's SM clock in the steady state, and how often it was throttled."""

    mean_mhz: float
    held_down_share: dict[str, float]  # Of the readings, by reason.


def slowest_link(host_count: int, gpus: list[Gpu]) -> Link | None:
    if host_count > 1:
        return NETWORK
    if not gpus:
        return None
    are_joined = not any(other.index in gpu.no_nvlink_to for gpu in gpus for other in gpus)
    links = min(gpu.nvlinks or 0 for gpu in gpus)
    if are_joined and links:
        return Link("NVLink", links * NVLINK_BYTES_PER_S)
    slots = [(gpu.pcie_generation or 0, gpu.pcie_lanes or 0) for gpu in gpus]
    generation, lanes = min(slots, key=lambda slot: 2 ** slot[0] * slot[1])
    if not generation or not lanes:
        return None
    rate = lanes * PCIE_3_LANE_BYTES_PER_S * 2.0 ** (generation - 3)
    return Link(f"PCIe {generation}.0 x{lanes}", rate, is_pcie=True)


def measure_clocks(gpu: Gpu, window: Window) -> Clocks | None:
    in_window = during(gpu.series, window)
    if in_window is None:
        return None
    mean_mhz = mean_of(gpu.series, "sm_clock_mhz", in_window)
    if mean_mhz is None:
        return None
    bits = np.nan_to_num(gpu.series.column("clock_reasons")[in_window]).astype(np.int64)
    counts = reading_counts(gpu.series)[in_window]
    shares = {
        why: float(np.average(bits & mask > 0, weights=counts))
        for why, mask in THROTTLE_BITS.items()
    }
    return Clocks(mean_mhz, shares)
