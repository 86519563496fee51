"""Works out a pipeline's step time from its stages' own work, as it is and as it could be.

The slowest stage runs every micro-batch in turn, and waits for one to pass through each of the
others. That wait is the bubble.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from whyidle.model.arrays import Floats

# Arithmetic: with forward and both halves of backward equally long, a zero-bubble schedule that
# waits for the update is left with a third of 1F1B's bubble.
ZERO_BUBBLE_SHARE = 1 / 3


@dataclass(frozen=True)
class StageTimes:
    """One stage's own time in a step, without any wait for another rank."""

    ranks: tuple[int, ...]  # All that run it.
    model_ms: float  # Forward and backward.
    update_ms: float = 0.0
    # Other work in each timed step: among the micro-batches, and before or after them.
    host_among_ms: Floats = field(default_factory=lambda: np.zeros(1))
    host_between_ms: Floats = field(default_factory=lambda: np.zeros(1))

    @property
    def host_ms(self) -> float:
        return float(self.host_among_ms.mean() + self.host_between_ms.mean())

    @property
    def own_ms(self) -> float:
        return self.model_ms + self.update_ms + self.host_ms


@dataclass(frozen=True)
class PipelineTimes:
    """A pipeline's stages in order, its schedule and its measured step."""

    stages: tuple[StageTimes, ...]
    step_ms: float
    microbatches: float  # Between two moments at which it is empty. Infinite if it never is.
    chunks: int = 1
    splits_backward: bool = False

    @property
    def slowest(self) -> int:
        return int(np.argmax([stage.model_ms for stage in self.stages]))

    @cached_property
    def bubble_ms(self) -> float:
        """Return what filling and draining add to a step. It is no more than was measured."""
        return max(min(self._expected_ms, self.step_ms) - self._busy_ms, 0)

    @cached_property
    def unexplained_ms(self) -> float:
        """Return the part of a step that is neither work nor bubble: transfers and collectives."""
        return max(self.step_ms - self._expected_ms, 0)

    @property
    def bubble_share_if_even(self) -> float:
        even = self.with_even_stages()
        return even.bubble_ms / even.step_ms

    def with_microbatches(self, microbatches: float) -> PipelineTimes:
        """Return the times with the same batch split into this many parts."""
        changed = replace(self, microbatches=microbatches)
        bubble_ms = min(
            changed._expected_ms - changed._busy_ms,
            self.bubble_ms * self.microbatches / microbatches,
        )
        return replace(changed, step_ms=self.step_ms - self.bubble_ms + bubble_ms)

    def with_even_stages(self) -> PipelineTimes:
        model_ms = float(np.mean([stage.model_ms for stage in self.stages]))
        update_ms = float(np.mean([stage.update_ms for stage in self.stages]))
        stages = (replace(each, model_ms=model_ms, update_ms=update_ms) for each in self.stages)
        changed = replace(self, stages=tuple(stages))
        step_ms = min(changed._expected_ms + self.unexplained_ms, self.step_ms)
        return replace(changed, step_ms=step_ms)

    def added_by_ms(self, position: int, replica: StageTimes) -> float:
        """Return what a replica that is slower than its stage's typical one adds to a step."""
        stages = list(self.stages)
        stages[position] = replica
        added_ms = replace(self, stages=tuple(stages))._expected_ms - self._expected_ms
        return max(added_ms, 0)

    def without_hidden_host_work(self) -> PipelineTimes:
        """Return the times with only the host work that lengthens the step as it is."""
        stages = []
        for position, stage in enumerate(self.stages):
            share = self.exposed_share(position)
            among_ms = stage.host_among_ms * share
            between_ms = stage.host_between_ms * share
            stages.append(replace(stage, host_among_ms=among_ms, host_between_ms=between_ms))
        return replace(self, stages=tuple(stages))

    def exposed_share(self, position: int) -> float:
        """Return how much of a stage's host work lengthens the step. It would wait for the rest."""
        stage = self.stages[position]
        if not stage.host_ms:
            return 1.0
        # A row for each of that stage's steps, since a rare pause is hidden less than its mean.
        among_ms = np.tile([each.model_ms for each in self.stages], (len(stage.host_among_ms), 1))
        between_ms = np.tile([each.update_ms for each in self.stages], (len(among_ms), 1))
        without_ms = self._step_ms(among_ms[:1], between_ms[:1])
        among_ms = among_ms.astype(float)
        between_ms = between_ms.astype(float)
        among_ms[:, position] += stage.host_among_ms
        between_ms[:, position] += stage.host_between_ms
        return min((self._step_ms(among_ms, between_ms) - without_ms) / stage.host_ms, 1)

    @cached_property
    def _own_ms(self) -> tuple[Floats, Floats]:
        """Return the stages' times among the micro-batches, and between steps, as one row each."""
        among_ms = [each.model_ms + each.host_among_ms.mean() for each in self.stages]
        between_ms = [each.update_ms + each.host_between_ms.mean() for each in self.stages]
        return np.array([among_ms]), np.array([between_ms])

    @cached_property
    def _expected_ms(self) -> float:
        return self._step_ms(*self._own_ms)

    @cached_property
    def _busy_ms(self) -> float:
        return self._step_ms(*self._own_ms, has_a_bubble=False)

    def _step_ms(self, among_ms: Floats, between_ms: Floats, has_a_bubble: bool = True) -> float:
        """Return the mean step, given times with a row for each step and a column per stage.

        A stage's last backward ends once its micro-batches have been through all later stages.
        Only then can it do what lies between steps. The longest such round is the step.
        """
        if math.isinf(self.microbatches):
            return float((among_ms + between_ms).max(axis=1).mean())
        round_ms = np.maximum.accumulate(among_ms[:, ::-1], axis=1)[:, ::-1]
        if has_a_bubble:
            all_ms = np.cumsum(among_ms[:, ::-1], axis=1)[:, ::-1]
            bubble_ms = (all_ms - round_ms) / self.microbatches / self.chunks
            if self.splits_backward:
                bubble_ms *= ZERO_BUBBLE_SHARE
            # However it is cut into chunks, one micro-batch goes through them in turn.
            round_ms = np.maximum(round_ms + bubble_ms, all_ms / self.microbatches)
        return float((round_ms + between_ms).max(axis=1).mean())
