"""Puts the ranks' aligned steps side by side, and tells communication from waiting."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.analysis.ranks.aligned_steps import AlignedSteps, DrawnSteps
from whyidle.analysis.ranks.peers import Peers
from whyidle.analysis.ranks.traffic import TrafficTotals, Weights, measure_communication
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Floats, Ints, Mask

MIN_ALIGNED_STEPS = 3
# Ranks leave a collective together. Aligned steps that differ in length by this share,
MISALIGNED_SHARE = 0.25
# and by this much more, are not the same steps.
JITTER_MS = 10


@dataclass(frozen=True)
class AllSteps:
    """What is known of every compared step, where phases and elements are only a sample's."""

    own_ms: NDArray[np.float32]  # By rank and aligned step.
    means_ms: Floats  # By rank and phase.
    mean_elements: Floats
    ranks: list[AlignedSteps]
    rows: Ints  # Of the compared steps, among each rank's.


@dataclass(frozen=True)
class RankComparison(TrafficTotals):
    """The ranks' common aligned steps, and the traffic of the rank that waits least.

    Arrays have a row per rank, and times are per step.
    """

    step_count: int
    phases_ms: NDArray[np.float32]  # By rank, aligned step and phase.
    input_elements: Floats  # By rank and aligned step.
    updates: float
    # These are by rank. Without the first, all ranks communicate for as long as `traffic` says.
    own_communication_ms: Floats | None = None
    between_stages_ms: Floats | float = 0.0  # In collectives with a pipeline's other stages.
    other_stages_ms: float = 0.0  # The own work of the busiest rank in those.
    exposed_share: float = 1.0  # Of a late rank's extra time, where the schedule tells it instead.
    numbers: Ints | None = None  # Of these aligned steps, among all of a run's.
    all_steps: AllSteps | None = None
    # Of long runs, steps are drawn with unequal chances. Each is scaled by this, for plain means.
    scales: Floats | float = 1.0

    @functools.cached_property
    def own_ms(self) -> NDArray[np.floating[Any]]:
        """Return each rank's time outside collectives, in each aligned step."""
        if self.all_steps:
            return self.all_steps.own_ms
        own_ms: Floats = self.phases_ms.sum(axis=2, dtype=float)
        return own_ms - self.phases_ms[:, :, phases.COLLECTIVE]

    @functools.cached_property
    def means_ms(self) -> Floats:
        """Return each rank's mean time in each phase."""
        if self.all_steps:
            return self.all_steps.means_ms
        means_ms: Floats = self.phases_ms.mean(axis=1, dtype=float)
        return means_ms

    @functools.cached_property
    def mean_elements(self) -> Floats:
        if self.all_steps:
            return self.all_steps.mean_elements
        elements: Floats = self.input_elements.mean(axis=1)
        return elements

    def draw_error_ms(self, scaled_ms: Floats) -> Floats:
        """Return the standard error that the draw gives to the mean of each row of steps.

        Steps are drawn in stretches, and a rank may be slow for all of one.
        """
        if self.numbers is None or isinstance(self.scales, float):
            return np.zeros(len(scaled_ms))
        chances = len(self.scales) / (self.scales * (np.ptp(self.numbers) + 1))
        apart_ms = scaled_ms - self.scales * scaled_ms.mean(axis=1, keepdims=True)
        apart_ms *= np.sqrt(1 - chances.clip(max=1))
        starts = np.flatnonzero(np.diff(self.numbers, prepend=-2) > 1)
        totals_ms = np.add.reduceat(apart_ms, starts, axis=1)
        error_ms: Floats = np.linalg.norm(totals_ms, axis=1) / len(self.scales)
        return error_ms

    @functools.cached_property
    def step_ms(self) -> float:
        return float(self.means_ms.sum(axis=1).mean())

    @functools.cached_property
    def communication_by_row_ms(self) -> Floats:
        if self.own_communication_ms is None:
            return np.full(len(self.phases_ms), self.communication_ms)
        return self.own_communication_ms

    @functools.cached_property
    def waiting_ms(self) -> Floats:
        """Return each rank's time in collectives with its peers beyond what communication takes."""
        inside_ms = self.means_ms[:, phases.COLLECTIVE]
        return (inside_ms - self.between_stages_ms - self.communication_by_row_ms).clip(min=0)


def compare(
    ranks: list[AlignedSteps], peers: Peers, other_stages_ms: float
) -> RankComparison | None:
    """Return None if the ranks have too few aligned steps in common, or those do not line up."""
    count = min(len(aligned.timed) for aligned in ranks)
    shared = functools.reduce(np.logical_and, (aligned.timed[:count] for aligned in ranks))
    detailed, samples = _common_detail(ranks, shared)
    if np.count_nonzero(detailed) < MIN_ALIGNED_STEPS:
        return None
    step_count = int(ranks[0].steps[:count][shared].sum())
    per_step = np.count_nonzero(shared) / step_count
    phases_ms = np.stack([sample.phases_us for sample in samples])
    phases_ms *= per_step / 1000
    lengths_ms = phases_ms.sum(axis=2)
    apart_ms = np.median(np.abs(lengths_ms - lengths_ms[0]), axis=1)
    if not lengths_ms.any() or apart_ms.max() > MISALIGNED_SHARE * lengths_ms.mean() + JITTER_MS:
        return None
    ones = np.ones(np.count_nonzero(detailed))
    weights = Weights(ones, ones, step_count)
    all_steps = None
    scales: Floats | float = 1.0
    compared = shared
    if any(isinstance(aligned, DrawnSteps) for aligned in ranks):
        drawn = _weights_of_a_draw(ranks, shared, detailed)
        weights = Weights(drawn, drawn, step_count)
        scales = drawn / drawn.mean()
        phases_ms *= (drawn / drawn.mean())[:, None]
        compared = detailed
    elif np.any(shared > detailed):
        weights = _weights_of_a_sample(ranks, shared, detailed, step_count)
        all_steps = _all_steps(ranks, shared, per_step)
    communication = measure_communication(samples, weights, peers.joins_stages)
    comparison = RankComparison(
        step_count=step_count,
        phases_ms=phases_ms,
        input_elements=np.stack([sample.input_elements for sample in samples]) * per_step * scales,
        traffic=communication.traffic,
        updates=ranks[0].means(shared).updates * per_step,
        own_communication_ms=communication.by_row_ms,
        between_stages_ms=communication.between_stages_ms,
        other_stages_ms=other_stages_ms,
        numbers=ranks[0].first + np.flatnonzero(compared),
        all_steps=all_steps,
        scales=scales,
    )
    if all_steps and peers.is_a_pipeline:
        # The sample gives only the share of each rank's collectives that is with other stages.
        sampled_ms = phases_ms[:, :, phases.COLLECTIVE] @ weights.of_times / shared.sum()
        shares = communication.between_stages_ms / np.maximum(sampled_ms, 1e-9)
        between_ms = shares * all_steps.means_ms[:, phases.COLLECTIVE]
        return replace(comparison, between_stages_ms=between_ms)
    return comparison


def _common_detail(ranks: list[AlignedSteps], shared: Mask) -> tuple[Mask, list[AlignedSteps]]:
    """Return the shared steps that all ranks know in detail, and each rank's record of them."""
    known = [aligned.in_detail() for aligned in ranks]
    rank_counts = np.zeros(max(len(aligned.timed) for aligned in ranks), dtype=int)
    for rows, _ in known:
        rank_counts[rows] += 1
    detailed = rank_counts == len(ranks)
    detailed[: len(shared)] &= shared
    return detailed[: len(shared)], [sample.only(detailed[rows]) for rows, sample in known]


def _weights_of_a_draw(ranks: list[AlignedSteps], shared: Mask, detailed: Mask) -> Floats:
    """Ranks cast the same lot for a step, so its chance on all of them is its least on any.

    Every step's length is known, so the weights are scaled to give each length its true count.
    """
    numbers = np.flatnonzero(detailed)
    drawn = [aligned for aligned in ranks if isinstance(aligned, DrawnSteps)]
    weights: Floats = np.max(
        [aligned.weights[np.searchsorted(aligned.numbers, numbers)] for aligned in drawn], axis=0
    ).astype(float)
    in_doubt = weights > 1
    if in_doubt.any():
        lengths = functools.reduce(np.maximum, (each.lengths[: len(shared)] for each in drawn))
        left = shared.copy()
        left[numbers[~in_doubt]] = False
        true_counts = np.bincount(lengths[left])
        classes = lengths[numbers[in_doubt]]
        weights[in_doubt] *= true_counts[classes] / np.bincount(classes, weights[in_doubt])[classes]
        # Lengths of which no step was drawn are shared out.
        weights[in_doubt] *= (shared.sum() - weights[~in_doubt].sum()) / weights[in_doubt].sum()
    return weights


def _weights_of_a_sample(
    ranks: list[AlignedSteps], shared: Mask, detailed: Mask, step_count: int
) -> Weights:
    """A sampled step stands for those with as many calls.

    Its times are scaled so that the least time in collectives, which is known of every step, comes
    out right. So a link that is slow only now and then counts in full.
    """
    count = len(shared)
    calls = ranks[0].calls[:count]
    least_us = functools.reduce(np.minimum, (aligned.inside_us()[:count] for aligned in ranks))

    def weights_for(values: Floats) -> Floats:
        whole, sampled = (np.bincount(calls, values * chosen) for chosen in (shared, detailed))
        weights = (whole / np.maximum(sampled, 1e-9))[calls[detailed]]
        # Any steps whose number of calls is in no sampled step are shared out.
        scaled: Floats = weights * whole.sum() / max(whole[sampled > 0].sum(), 1e-9)
        return scaled

    return Weights(
        weights_for(np.ones(count)), weights_for(least_us.astype(float) + 1e-3), step_count
    )


def _all_steps(ranks: list[AlignedSteps], shared: Mask, per_step: float) -> AllSteps:
    rows = np.flatnonzero(shared)
    own_ms = np.empty((len(ranks), len(rows)), np.float32)
    for row, aligned in enumerate(ranks):
        own_ms[row] = aligned.own_us()[rows]
    own_ms *= per_step / 1000
    phases_us, elements, _ = zip(*(aligned.means(shared) for aligned in ranks), strict=True)
    return AllSteps(
        own_ms, np.array(phases_us) * per_step / 1000, np.array(elements) * per_step, ranks, rows
    )
