"""Measures what it costs to produce one batch, in whichever thread or worker produces it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whyidle.analysis.stacks.classify import collates
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    hottest,
    label_of,
    totals,
    weights_by_stack,
)
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.stack import Stack
from whyidle.model.timeline import Fetches, Samples

STAGES = ("storage", "preprocessing", "collate")
MAX_BATCH_PARTS = 8
MAX_BATCHES_PER_ROW = 32  # Past that, the row before was another loader's.


class BatchProducer(NamedTuple):
    """A thread or worker that produces batches, and which of its fetches count."""

    fetches: Fetches
    counted: Mask
    samples: Samples | None
    sampled: Mask | None = None  # The samples that count, if not just those in counted fetches.

    @property
    def batches(self) -> Ints:
        """Return how many batches each row stands for.

        Of the trainer's quick fetches, only some are given a row.
        """
        if self.fetches.counts is not None:
            return self.fetches.counts * self.counted
        since = np.diff(self.fetches.index, prepend=self.fetches.index[:1])
        # The trainer skips more where steps are very short. Each such fetch has made two marks.
        marked = np.diff(self.fetches.mark, prepend=self.fetches.mark[:1]) // 2
        most = marked.clip(MAX_BATCHES_PER_ROW, marks.MAX_FETCHES_PER_ROW)
        return np.where(self.counted, since.clip(1, most), 0)


@dataclass(frozen=True)
class BatchCost:
    """The mean time that one batch takes to produce."""

    stages_ms: dict[str, float]
    cpu_ms: float
    queue_ms: float  # Waiting for a core, which is in none of the stages.
    spots: dict[str, Hotspot | None]  # By stage.
    parts_ms: dict[str, float]  # By line or transform, largest first.

    @property
    def ms(self) -> float:
        return sum(self.stages_ms.values())

    @property
    def is_mostly_cpu(self) -> bool:
        return self.cpu_ms > self.ms / 2


def measure_batch_cost(producers: list[BatchProducer]) -> BatchCost | None:
    """Return the mean over all the producers, or None if no batch counts."""
    count = sum(producer.batches.sum() for producer in producers)
    if not count:
        return None

    def mean_ms(column: str) -> float:
        total_us = sum(
            (getattr(producer.fetches, column) * producer.batches).sum() for producer in producers
        )
        return float(total_us / count / 1000)

    # CPU time is capped, since a kernel that counts it in ticks can overshoot.
    read_ms = max(mean_ms("read_wall_us") - mean_ms("read_queue_us"), 0)
    collate_ms = max(mean_ms("collate_wall_us") - mean_ms("collate_queue_us"), 0)
    read_cpu_ms = min(mean_ms("read_cpu_us"), read_ms)
    stages_ms = dict(zip(STAGES, (read_ms - read_cpu_ms, read_cpu_ms, collate_ms), strict=True))
    weights = {
        stage: [pair for producer in producers for pair in _stage_weights(producer, stage)]
        for stage in STAGES
    }
    parts_ms: dict[str, float] = {}
    for stage, time_ms in stages_ms.items():
        by_name = totals(weights[stage], label_of)
        for name, time_us in by_name.items():
            if name:
                parts_ms[name] = parts_ms.get(name, 0) + time_ms * time_us / by_name.total()
    return BatchCost(
        stages_ms=stages_ms,
        cpu_ms=read_cpu_ms + min(mean_ms("collate_cpu_us"), collate_ms),
        queue_ms=mean_ms("read_queue_us") + mean_ms("collate_queue_us"),
        spots={stage: hottest(weights[stage]) for stage in STAGES},
        parts_ms=dict(sorted(parts_ms.items(), key=lambda item: -item[1])[:MAX_BATCH_PARTS]),
    )


def ready_us(fetches: Fetches) -> Ints:
    """Return when each batch was finished."""
    return fetches.start_us + fetches.read_wall_us + fetches.collate_wall_us


def _stage_weights(producer: BatchProducer, stage: str) -> Weights:
    """Return the producer's sampled time in one stage, by stack."""
    fetches, counted, samples, sampled = producer
    if samples is None:
        return []
    if sampled is None:
        row = np.searchsorted(fetches.start_us, samples.host_us, "right") - 1
        chosen = (row >= 0) & counted[row] & (samples.host_us <= ready_us(fetches)[row])
    else:
        chosen = sampled.copy()
    if stage != "collate":
        chosen &= (samples.state == marks.BLOCKED) == (stage == "storage")
    weights = weights_by_stack(samples.stacks, samples.stack[chosen], samples.elapsed_us[chosen])
    inside = [pair for pair in weights if sampled is None or is_in_a_fetch(pair[0])]
    return [pair for pair in inside if collates(pair[0]) == (stage == "collate")]


def is_in_a_fetch(stack: Stack) -> bool:
    return bool(stack) and stack[0].function == marks.FETCH_BOUNDARY
