"""Joins a timeline's stack samples with the signs that their stacks show."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from whyidle.analysis.rollouts.calls import ModelCalls
from whyidle.analysis.rollouts.stacks import LoopReader, Sign
from whyidle.analysis.stacks.hotspots import above_the_model
from whyidle.journal import marks
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Process
from whyidle.model.stack import Frame
from whyidle.model.timeline import Samples, Timeline

# Measured: a line of small tensor operations has released the GIL in 15% to 60% of its samples,
# and one of pure Python in under 4%.
MAX_NATIVE_SHARE = 0.1
MIN_LINE_SAMPLES = 8


class Evidence:
    """What all of a thread's samples show, as arrays with a row for each sample."""

    def __init__(
        self, process: Process, timeline: Timeline, samples: Samples, calls: ModelCalls
    ) -> None:
        kept = samples.mark >= 0
        self.segment = samples.mark[kept]
        self.state = samples.state[kept]
        self._stacks = samples.stacks
        self._keys, self._which = np.unique(samples.stack[kept], return_inverse=True)
        activity = timeline.activity[self.segment]
        self.in_a_call = np.isin(activity, (marks.FORWARD, marks.COMPILED))
        self.outside: Mask = activity == marks.OTHER
        learning = np.isin(self.segment, calls.at[calls.grad & ~calls.may_act])
        learning |= activity == marks.BACKWARD
        self.reader = LoopReader(
            process.model_calls + self._frames_above_the_model(self.in_a_call),
            self._frames_above_the_model(learning),
        )
        signs = [self.reader.signs_of(self._stacks.get(key, ())) for key in self._keys]
        self._signs = np.array(signs, dtype=np.int64)[self._which]

    def _frames_above_the_model(self, chosen: Mask) -> list[Frame]:
        frames: list[Frame] = []
        for key in self._keys[np.unique(self._which[chosen])]:
            stack = self._stacks.get(key, ())
            above = above_the_model(stack)
            if len(above) < len(stack):  # Else the thread had moved on since its latest mark.
                frames += above
        return frames

    def shows(self, signs: Sign) -> Mask:
        """Return the samples that show any of these signs."""
        found: Mask = self._signs & int(signs) != 0
        return found

    @cached_property
    def _line(self) -> Ints:
        """Return a number for each sample's line of the loop, which is 0 if it has none."""
        numbers: dict[str | None, int] = {None: 0}
        lines = (self.reader.line_of_the_loop(self._stacks.get(key, ())) for key in self._keys)
        of_stacks = [numbers.setdefault(line, len(numbers)) for line in lines]
        return np.array(of_stacks, dtype=np.int64)[self._which]

    @cached_property
    def without_tensors(self) -> Mask:
        """Return the samples outside the model, on lines that run pure Python or are blocked."""
        native = self.outside & (self.state == marks.IN_NATIVE_CODE)
        counts = np.bincount(self._line, self.outside)
        is_pure = np.bincount(self._line, native) < MAX_NATIVE_SHARE * counts
        is_pure &= counts >= MIN_LINE_SAMPLES
        found: Mask = self.outside & is_pure[self._line] & ~self.shows(Sign.TORCH | Sign.CHORE)
        return found

    @property
    def other_work(self) -> Mask:
        """Return the samples outside the model that are neither tensor operations nor chores."""
        in_a_helper = self.outside & self.shows(Sign.HELPER) & ~self.shows(Sign.CHORE)
        return in_a_helper | self.without_tensors

    def on_the_lines_of(self, chosen: Mask) -> Mask:
        """Return the samples on any line of the loop that a chosen sample is on."""
        found: Mask = np.isin(self._line, self._line[chosen]) & (self._line > 0)
        return found | chosen
