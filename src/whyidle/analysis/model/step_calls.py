"""Counts a mean step's model calls, and so how many times a step holds each part of a sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest
from whyidle.analysis.model.samples import Calls, ModelSample, Signature
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.operators import Stage


@dataclass(frozen=True)
class StepCalls:
    """What a mean timed step calls, without validation. Times are on the step's own clock."""

    calls: dict[Signature, Calls]
    calls_ms: dict[Signature, float]
    backward_passes: float
    backward_ms: float
    updates: float
    update_ms: float
    outside_ms: float  # In none of those, and not loading or copying a batch.

    def weight(self, sample: ModelSample, call: int, stage: Stage, power: int = 1) -> float:
        """Return what a sample's amount is multiplied by to give a step's.

        The amount grows with the input's length to this power. At 0 it goes by the calls alone.
        """
        if stage is Stage.OPTIMIZER:
            return self.updates / max(sample.updates, 1)
        if not sample.calls:
            return self.backward_passes / max(sample.backward_passes, 1)
        signature, sampled = list(sample.calls.items())[call]
        usual = self.calls.get(signature)
        if usual is None or not sampled.number:
            return 0.0
        if stage is Stage.OTHER or not (sampled.elements and usual.elements):
            power = 0
        return usual[power] / sampled[power]


def count_calls(table: StepTable) -> StepCalls:
    timeline = table.timeline
    counts = table.in_steady & ~table.validation
    is_a_model = timeline.about(*MODEL) & timeline.has(marks.WEIGHTS)
    begins, ends = _outermost(is_a_model, timeline.has(marks.END))
    kept = counts[begins]
    begins = begins[kept]
    ends = ends[kept]

    in_backward = timeline.activity == marks.BACKWARD
    waits = timeline.begins(marks.COLLECTIVE)
    # A compiled function may hold backward too, and a wait for other ranks is no module's time.
    forward_us = np.append(0, np.cumsum(table.duration_us * ~(in_backward | waits)))
    elements = timeline.size[ends].astype(float)
    rows = np.maximum(timeline.size[begins], 1)
    columns = (
        np.ones(len(ends)),
        elements,
        elements**2 / rows,
        forward_us[ends] - forward_us[begins],
    )
    codes = timeline.key[begins].astype(np.int64) * 2 + timeline.has(marks.GRAD)[begins]
    found, group = np.unique(codes, return_inverse=True)
    weights = table.weights[begins]
    totals = np.array([np.bincount(group, each * weights) for each in columns]) / table.timed_count
    signatures = [(int(code) // 2, bool(code % 2)) for code in found]

    in_a_call = latest(is_a_model, ~timeline.has(marks.END))
    updating = np.isin(timeline.activity, (marks.OPTIMIZER, marks.CLIP))
    passes = timeline.ends(marks.BACKWARD) & timeline.has(marks.GRAD)
    outside = (timeline.activity == marks.OTHER) | (timeline.activity == marks.FORWARD)
    return StepCalls(
        calls={each: Calls(*totals[:3, at].tolist()) for at, each in enumerate(signatures)},
        calls_ms={each: float(totals[3, at]) / 1000 for at, each in enumerate(signatures)},
        backward_passes=_per_step(table, passes),
        backward_ms=table.mean_ms(counts & in_backward & ~waits),
        updates=_per_step(table, timeline.completes(marks.OPTIMIZER)),
        update_ms=table.mean_ms(counts & updating & ~waits),
        outside_ms=table.mean_ms(counts & outside & ~in_a_call & ~waits),
    )


def _outermost(is_a_model: Mask, is_an_end: Mask) -> tuple[Ints, Ints]:
    """Return the marks that begin and end each model call that no other encloses."""
    at = np.flatnonzero(is_a_model)
    depth = np.cumsum(1 - 2 * is_an_end[at].astype(int))
    depth -= np.minimum.accumulate(
        np.minimum(depth, 0)
    )  # A trimmed timeline may begin with an end.
    begins = at[(depth == 1) & ~is_an_end[at]]
    ends = at[(depth == 0) & (np.append(0, depth[:-1]) == 1)]
    return begins[: len(ends)], ends


def _per_step(table: StepTable, ends: Mask) -> float:
    """Count marks that end something, which may be the edge that closes its step."""
    return table.count(np.append(ends[1:], False)) / table.timed_count
