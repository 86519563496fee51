"""Readings of a host or a GPU over time, from a run or a log."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from whyidle.model.arrays import Floats


@dataclass(frozen=True)
class Series:
    """Readings over time. NaN is a reading that could not be taken.

    A column may be kept in 32 bits where that loses nothing. `column` gives it in 64.
    """

    unix_s: Floats
    columns: dict[str, Floats]

    def column(self, name: str) -> Floats:
        if name in self.columns:
            return self.columns[name].astype(float, copy=False)
        return np.full(len(self.unix_s), np.nan)


def fit_in_32_bits(values: Floats) -> bool:
    with np.errstate(over="ignore"):
        return bool(((values.astype(np.float32) == values) | np.isnan(values)).all())


# Whose tool took a GPU's readings. A tracker, W&B or MLflow, does not say whose the card is.
Monitor = Literal["nvidia", "amd", "jetson", "tracker"]


@dataclass(frozen=True)
class Gpu:
    """One GPU and its readings."""

    index: int
    uuid: str | None
    name: str | None
    series: Series
    nvlinks: int | None = None
    pcie_generation: int | None = None
    pcie_lanes: int | None = None
    no_nvlink_to: tuple[int, ...] = ()  # The indices of other cards.
    host: str | None = None  # Only in a log of several hosts.
    programs: tuple[str, ...] = ()  # On it now. Only a watched machine has them.
    monitor: Monitor = "nvidia"
    is_integrated: bool = False  # It is on the CPU's chip, and uses the host's RAM.
