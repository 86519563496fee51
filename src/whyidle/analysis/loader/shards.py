"""Works out which workers make a stream's batches, when some run out of data before others.

A DataLoader takes one batch from each worker in turn, and leaves out those that have run dry.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.model.arrays import Floats, Ints
from whyidle.model.process import Process


@dataclass(frozen=True)
class Shares:
    """How many batches each worker had to give in one pass. Infinity if it never ran dry."""

    batches: Floats

    def place_of(self, worker: int, index: Ints) -> Ints:
        """Return the place in the pass of some of one worker's batches, or -1 if it had fewer."""
        place = np.zeros(len(index), dtype=int)
        for other, batches in enumerate(self.batches):
            place += np.minimum(batches, index + (other < worker)).astype(int)
        return np.where(index < self.batches[worker], place, -1)

    def busy_at(self, place: Ints) -> Ints:
        """Return how many workers still had data at each of these places in the pass."""
        ends = np.sort(self.batches[np.isfinite(self.batches)])
        dry_from = np.minimum(self.batches, ends[:, None]).sum(axis=1)
        return np.maximum(len(self.batches) - np.searchsorted(dry_from, place, "right"), 1)

    @property
    def busy_if_even(self) -> float:
        """Return how many workers would be busy on average, if all had a like share."""
        total = self.batches.sum()
        if not 0 < total < np.inf:
            return len(self.batches)
        return float(total / np.ceil(total / len(self.batches)))


@dataclass(frozen=True)
class WorkerUse:
    """How many of a stream's workers made its batches in the steady state."""

    batch_shares: dict[int, float]  # By the number of workers that had data then.
    busy_if_even: float

    @property
    def busy(self) -> float:
        """Return the number of workers that, always busy, would make the batches as quickly."""
        return 1 / sum(share / workers for workers, share in self.batch_shares.items())


def shares_by_pass(process: Process, worker_count: int, keys: list[int]) -> dict[int, Shares]:
    shares = {key: Shares(np.full(worker_count, np.inf)) for key in keys}
    for note in process.notes("worker_ran_dry"):
        if note["key"] in shares and note["worker"] < worker_count:
            shares[note["key"]].batches[note["worker"]] = note["batches"]
    return shares


def measure_worker_use(shares: dict[int, Shares], places: dict[int, Ints]) -> WorkerUse | None:
    """Return None if no worker ran dry. `places` are those of each pass's steady batches."""
    busy = [shares[key].busy_at(at) for key, at in places.items() if len(at)]
    if not busy or not any(np.isfinite(shares[key].batches).any() for key in places):
        return None
    counts = np.bincount(np.concatenate(busy))
    turns_if_even = sum(len(at) / shares[key].busy_if_even for key, at in places.items())
    return WorkerUse(
        {int(workers): float(counts[workers] / counts.sum()) for workers in np.flatnonzero(counts)},
        float(counts.sum() / turns_if_even),
    )
