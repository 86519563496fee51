"""One sampled thread's time, as arrays with a row for each stretch in one stack."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from whyidle.analysis.attached.activities import Activity, activity_of
from whyidle.analysis.stacks.hotspots import Weights, weights_by_stack
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.stack import Stack
from whyidle.model.timeline import Samples


class ThreadTime:
    """The rows of one thread, in order."""

    def __init__(self, samples: Samples) -> None:
        self.stacks = samples.stacks
        self.stack = samples.stack
        self.start_us = samples.host_us
        self.length_us = samples.elapsed_us.astype(float)
        self.end_us = self.start_us + samples.elapsed_us
        self.blocked: Mask = samples.state == marks.BLOCKED
        self._keys, self._which = np.unique(self.stack, return_inverse=True)

    def map_stacks(self, describe: Callable[[Stack], Any], kind: type = object) -> Any:
        """Return an array of what `describe` says of each row's stack."""
        described: Any = np.empty(len(self._keys), dtype=kind)
        for row, key in enumerate(self._keys):
            described[row] = describe(self.stacks.get(key, ()))
        return described[self._which]

    def where(self, test: Callable[[Stack], object]) -> Mask:
        passes: Mask = self.map_stacks(lambda stack: bool(test(stack)), bool)
        return passes

    def number(self, describe: Callable[[Stack], object]) -> Ints:
        """Return a number for each row, which is the same where `describe` says the same."""
        numbers: dict[object, int] = {}
        result: Ints = self.map_stacks(
            lambda stack: numbers.setdefault(describe(stack), len(numbers)), int
        )
        return result

    @cached_property
    def _activity(self) -> Ints:
        activity: Ints = self.map_stacks(lambda stack: activity_of(stack).value, int)
        return activity

    def is_in(self, *activities: Activity) -> Mask:
        return np.isin(self._activity, [activity.value for activity in activities])

    def time_us(self, chosen: Mask) -> float:
        return float(self.length_us[chosen].sum())

    def weights(self, chosen: Mask, time_us: Floats | None = None) -> Weights:
        """Return the chosen rows' time by stack. It is `length_us` unless another is given."""
        if time_us is None:
            time_us = self.length_us
        return weights_by_stack(self.stacks, self.stack[chosen], time_us[chosen])

    def overlap_us(self, other: ThreadTime, chosen: Mask) -> Floats:
        """Return how much of each row falls in the chosen rows of another thread."""
        chosen_us = other.length_us * chosen
        so_far_us = np.cumsum(chosen_us)
        edges_us = np.column_stack([other.start_us, other.end_us]).ravel()
        totals_us = np.column_stack([so_far_us - chosen_us, so_far_us]).ravel()
        by_the_end_us = np.interp(self.end_us, edges_us, totals_us)
        return np.asarray(by_the_end_us - np.interp(self.start_us, edges_us, totals_us))


def entries(into: Mask, out_of: Mask) -> Ints:
    """Return the rows of `into` that follow one of `out_of`, with only other rows between."""
    rows = np.flatnonzero(into | out_of)
    return rows[1:][into[rows[1:]] & ~into[rows[:-1]]]
