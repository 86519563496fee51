"""Works out, from the probe's note on an out-of-memory error, what was held and what was needed."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from whyidle.analysis.model.memory import TEMPORARIES, USABLE_DEVICE_SHARE
from whyidle.analysis.steps.step_ends import main_model_calls
from whyidle.journal import marks
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.timeline import Timeline

# Policy: what a CUDA context and its libraries take outside the allocator, where the error does
# not say.
CONTEXT_BYTES = 1 << 30
# The rank that ran out is among the first to fail, and reading a large run's journals is slow.
MAX_READ_PROCESSES = 4


@dataclass(frozen=True)
class Figures:
    """The probe's note. What it could not measure is None, or else zero."""

    where: str | None = None
    is_on_the_host: bool = False
    # From the error's message.
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    process_bytes: int | None = None  # With the context.
    allowed_bytes: int | None = None
    allocated_bytes: int | None = None
    unallocated_bytes: int | None = None
    reserved_bytes: int | None = None
    # From the job's objects.
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    saved_bytes: int = 0
    largest_saved_bytes: int = 0
    earlier_bytes: int | None = None  # Other tensors, as the first model call began.
    host_weight_bytes: int = 0
    trained_bytes: int = 0
    full_state_bytes: int = 0  # What the optimizers keep after their first update.
    trained_weights: int = 0
    reached_weights: int = 0  # Those that forward had used.
    has_an_optimizer: bool = False
    is_fused: bool = False
    is_sharded: bool = False
    is_float32: bool = False
    uses_autocast: bool = False
    is_checkpointed: bool = False
    has_expandable_segments: bool = False


@dataclass(frozen=True)
class Position:
    """Where in its loop the job was."""

    activity: int = marks.OTHER  # Of the call that raised.
    has_called_a_model: bool = False
    follows_the_model: bool = False  # Its last call was a model's, so this is the loss.
    batch: int | None = None
    has_grad: bool = False
    is_evaluating: bool = False  # It left training mode, and has run no backward since.
    backward_passes: int = 0


@dataclass(frozen=True)
class OutOfMemory:
    """One process that ran out of memory."""

    process: Process
    figures: Figures
    position: Position

    @property
    def trains(self) -> bool:
        return bool(self.figures.has_an_optimizer or self.position.backward_passes) or (
            self.position.activity == marks.BACKWARD
        )

    @property
    def is_in_the_batch(self) -> bool:
        """Return whether the line that failed works on a batch."""
        in_the_model = self.position.activity in (marks.FORWARD, marks.COMPILED, marks.BACKWARD)
        return in_the_model or self.position.follows_the_model

    @property
    def unallocated_bytes(self) -> int:
        """Return what the allocator had reserved and could not use."""
        figures = self.figures
        if figures.reserved_bytes and figures.allocated_bytes is not None:
            return figures.reserved_bytes - figures.allocated_bytes
        return figures.unallocated_bytes or 0

    @property
    def held_bytes(self) -> int:
        if self.figures.allocated_bytes is None:
            return self._model_bytes + self.figures.saved_bytes
        return self.figures.allocated_bytes

    @property
    def _model_bytes(self) -> int:
        figures = self.figures
        return figures.parameter_bytes + figures.gradient_bytes + figures.optimizer_bytes

    @property
    def capacity_bytes(self) -> int | None:
        """Return the most that tensors could have had."""
        figures = self.figures
        if figures.free_bytes is None:
            return None
        capacity_bytes = self.held_bytes + self.unallocated_bytes + figures.free_bytes
        return min(capacity_bytes, figures.allowed_bytes or capacity_bytes)

    @property
    def others_bytes(self) -> int:
        """Return what other processes held on the card."""
        figures = self.figures
        if figures.total_bytes is None or figures.free_bytes is None:
            return 0
        own_bytes = figures.process_bytes or (
            self.held_bytes + self.unallocated_bytes + CONTEXT_BYTES
        )
        return max(figures.total_bytes - figures.free_bytes - own_bytes, 0)

    @cached_property
    def grown_bytes(self) -> int:
        """Return how much more the device held between steps at the end than at the start."""
        if self.process.usage is None or self.figures.is_on_the_host:
            return 0
        readings = self.process.usage.column("device_bytes")
        readings = readings[~np.isnan(readings)]
        if not len(readings):
            return 0
        settled_bytes = self._model_bytes + (self.figures.earlier_bytes or 0)
        settled_bytes += max(self.figures.trained_bytes - self.figures.gradient_bytes, 0)
        rises = np.diff(readings)
        if len(rises) < 2 or np.median(rises) <= 0:
            return 0
        return int(max(readings[-1] - max(readings[0], settled_bytes), 0))

    @property
    def activation_bytes(self) -> int:
        figures = self.figures
        if not self.is_in_the_batch:
            return 0
        rest_bytes = self.held_bytes - self._model_bytes
        older_bytes = (figures.earlier_bytes or 0) + self.grown_bytes
        return max(rest_bytes - older_bytes, min(figures.saved_bytes, rest_bytes), 0)

    @property
    def other_bytes(self) -> int:
        return max(self.held_bytes - self._model_bytes - self.activation_bytes, 0)

    @property
    def state_bytes(self) -> int:
        """Return the optimizers' state, as it is once they have made an update."""
        return max(self.figures.optimizer_bytes, self.figures.full_state_bytes)

    @property
    def fixed_bytes(self) -> int:
        """Return what a whole step needs, whatever its batch."""
        fixed_bytes = self.figures.parameter_bytes
        if self.is_in_the_batch:
            fixed_bytes += self.other_bytes
        if self.trains:
            fixed_bytes += self.figures.trained_bytes + self.state_bytes
        return fixed_bytes

    @property
    def progress(self) -> float:
        """Return the share of its activations that forward had made, going by the weights used."""
        figures = self.figures
        is_in_forward = self.position.activity in (marks.FORWARD, marks.COMPILED)
        if not is_in_forward or not self.position.has_grad or not figures.trained_weights:
            return 1.0
        if not figures.reached_weights and self.activation_bytes > (figures.requested_bytes or 0):
            return 1.0  # Compiled code has no graph until it returns.
        return min((figures.reached_weights + 1) / figures.trained_weights, 1.0)

    @property
    def batch_bytes(self) -> float:
        """Return what a whole step would have needed for its batch."""
        requested_bytes = self.figures.requested_bytes or 0
        largest_bytes = max(requested_bytes, self.figures.largest_saved_bytes)
        made_bytes = (self.activation_bytes + requested_bytes) / self.progress
        return made_bytes + TEMPORARIES * largest_bytes

    @property
    def room_bytes(self) -> float | None:
        """Return what the fixed parts leave for a batch."""
        if self.capacity_bytes is None:
            return None
        return USABLE_DEVICE_SHARE * self.capacity_bytes - self.fixed_bytes

    @property
    def fitting_batch(self) -> int | None:
        """Return a batch that should fit, and that divides the job's if one is near. 0 is none."""
        batch = self.position.batch
        if not batch or self.room_bytes is None or not self.figures.requested_bytes:
            return None
        most = max(min(int(batch * self.room_bytes / self.batch_bytes), batch // 2), 0)
        nearby = range(most, most // 2, -1)
        return next((each for each in nearby if batch % each == 0), most)


def find_out_of_memory(run: Run) -> OutOfMemory | None:
    """Return the first process that such an error ended."""
    processes = sorted(run.processes, key=lambda each: each.ended_unix_s or np.inf)
    failed = [process for process in processes if process.error or process.failure]
    if run.status == "failed":  # Hydra catches the error, and exits.
        failed += [process for process in processes if not (process.error or process.failure)]
    failed.sort(key=lambda process: process.error != "OutOfMemoryError")
    for packed in failed[:MAX_READ_PROCESSES]:
        process = packed.unpacked()
        figures = _figures_of(process)
        if figures:
            timeline = max(process.timelines, key=_model_call_count, default=None)
            return OutOfMemory(process, figures, _position_in(timeline))
    return None


def _figures_of(process: Process) -> Figures | None:
    notes = process.notes("out_of_memory")
    is_named = process.error == "OutOfMemoryError"
    if not notes:
        if is_named:  # mp.spawn saw it, or the run is from an older release.
            return Figures(process.error_where)
        return None
    note = notes[-1]
    if not note["is_uncaught"] and process.error not in (None, "RuntimeError") and not is_named:
        return None  # The job caught it, and then failed for another reason.
    known = {field.name: note[field.name] for field in fields(Figures) if field.name in note}
    return Figures(**known)


def _model_call_count(timeline: Timeline) -> int:
    return timeline.count(main_model_calls(timeline))


def _position_in(timeline: Timeline | None) -> Position:
    if timeline is None:
        return Position()
    model = (marks.FORWARD, marks.COMPILED)
    others = (marks.INPUT, marks.BACKWARD, marks.OPTIMIZER, marks.CLIP)
    ends = np.flatnonzero(timeline.ends(*model, *others))
    calls = np.flatnonzero(main_model_calls(timeline) & ~timeline.has(marks.END))
    if not len(ends) or not len(calls):
        return Position()
    raised = timeline.has(marks.RAISED)
    last = ends[-1]
    activity = marks.OTHER
    is_in_a_model = timeline.subject[last] in model
    # A loss is a module too, and it has no weights.
    if raised[last] and (timeline.has(marks.WEIGHTS)[last] or not is_in_a_model):
        activity = int(timeline.subject[last])
    elif timeline.subject[last] == marks.COMPILED:  # Its end does not say whether it raised.
        activity = marks.COMPILED
    backward = np.flatnonzero(timeline.completes(marks.BACKWARD))
    same_model = calls[timeline.key[calls] == timeline.key[calls[-1]]]
    in_eval_mode = timeline.has(marks.EVAL_MODE)
    in_training = same_model[~in_eval_mode[same_model]]
    is_evaluating = False
    if len(in_training) and in_eval_mode[calls[-1]]:
        first_evaluation = same_model[np.searchsorted(same_model, in_training[-1]) + 1]
        is_evaluating = not (backward > first_evaluation).any() and activity != marks.BACKWARD
    return Position(
        activity=activity,
        has_called_a_model=True,
        follows_the_model=is_in_a_model and activity == marks.OTHER,
        batch=int(timeline.size[calls[-1]]) or None,
        has_grad=bool(timeline.has(marks.GRAD)[calls[-1]]),
        is_evaluating=is_evaluating,
        backward_passes=timeline.count(timeline.completes(marks.BACKWARD)),
    )
