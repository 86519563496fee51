"""Measures one rank's steps as a pipeline's stage would have them. It may turn out to be none."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import any_between, latest, sum_between, upcoming
from whyidle.analysis.stages import passes
from whyidle.analysis.stages.neighbours import Neighbours, find_neighbours
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.analysis.steps.work_done import opens_a_micro_batch, training_calls
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective, Process

_HOST_PHASES = (phases.INPUT, phases.H2D, phases.RESIDUAL)


@dataclass(frozen=True)
class Schedule:
    """What torch's or DeepSpeed's schedule says of itself."""

    library: str
    stage: int
    stages: int
    microbatches: int
    where: str | None  # The line that made it.


@dataclass(frozen=True)
class StageSteps:
    """One rank's timed steps. Times are per step."""

    schedule: Schedule | None
    neighbours: Neighbours
    where: str | None  # The line that waits longest for another stage.
    microbatches: float
    # Those between two moments at which none is under way. It says most on the first stage.
    microbatches_per_fill: float
    chunks: int  # The parts of the model that it runs in turn, as in an interleaved schedule.
    splits_backward: bool  # Into the gradients of inputs and of weights, as zero-bubble ones do.
    # Input, copies and residual in each step: among the micro-batches, and before or after them.
    host_among_ms: Floats
    host_between_ms: Floats


def measure_stage(table: StepTable, process: Process) -> StageSteps | None:
    """Return None unless the timed steps run a model, and send or receive."""
    if not table.steady_us or not passes.has_transfers(process):
        return None
    timeline = table.timeline
    calls = training_calls(table)
    opens = np.flatnonzero(calls & opens_a_micro_batch(table, calls, process))
    transfers = passes.collectives(timeline, process, passes.is_a_transfer) & table.in_steady
    if not table.in_steady[opens].any() or not transfers.any():
        return None
    first_calls = np.zeros(len(timeline), dtype=bool)
    first_calls[opens[np.diff(table.step_of(opens), prepend=-2) > 0]] = True

    counted = table.in_steady
    if table.steps.found_by == "backward":  # Such steps may begin with micro-batches under way.
        counted = np.ones_like(counted)
    microbatches = np.count_nonzero(table.in_steady[opens]) / table.timed_count
    opens = opens[counted[opens]]
    schedule = _schedule(table, process)
    backward = timeline.begins(marks.BACKWARD) & counted & ~table.validation
    full_passes = np.flatnonzero(backward & timeline.has(marks.GRAD))
    chunks = max(round(len(full_passes) / len(opens)), 1)
    if schedule:
        chunks = max(round(np.count_nonzero(calls & counted) / len(opens)), 1)
    among = _among_the_micro_batches(table, calls, first_calls)
    on_the_host = np.isin(table.phase, _HOST_PHASES)
    waits_us = np.bincount(timeline.key[transfers], table.duration_us[transfers])
    return StageSteps(
        schedule=schedule,
        neighbours=find_neighbours(table, process, first_calls),
        where=process.collectives.get(int(waits_us.argmax()), Collective("", None)).where,
        microbatches=microbatches,
        microbatches_per_fill=_per_fill(table, process, schedule, opens, full_passes),
        chunks=chunks,
        splits_backward=int(backward.sum()) - len(full_passes) >= len(opens),
        host_among_ms=_in_each_step_ms(table, on_the_host & among),
        host_between_ms=_in_each_step_ms(table, on_the_host & ~among),
    )


def _schedule(table: StepTable, process: Process) -> Schedule | None:
    """Return the schedule that the timed steps ran most often, validation apart."""
    at, trains = passes.passes_and_which_train(table.timeline)
    keys = table.timeline.size[at[table.in_steady[at - 1] & (trains | ~trains.any())]]
    if not len(keys):
        return None
    key = np.bincount(keys).argmax()
    notes = (note for note in process.notes("schedule") if note["key"] == key)
    return next((Schedule(*map(note.get, Schedule.__dataclass_fields__)) for note in notes), None)  # type: ignore[arg-type]


def _per_fill(
    table: StepTable, process: Process, schedule: Schedule | None, opens: Ints, backward: Ints
) -> float:
    if not table.timeline.about(marks.BACKWARD).any():
        return _per_fill_of_inference(table, process, opens)
    if schedule:
        return schedule.microbatches
    if not len(backward):
        return math.inf
    # The pipeline is empty once backward has caught up with forward.
    forward_done = np.searchsorted(opens, backward) * len(backward)
    backward_done = np.arange(1, len(backward) + 1) * len(opens)
    fills = int(np.count_nonzero(backward_done >= forward_done))
    return max(min(len(opens), len(backward)) / fills, 1)


def _per_fill_of_inference(table: StepTable, process: Process, opens: Ints) -> float:
    """With no backward, the pipeline empties only if the first stage waits for the last."""

    peers = {collective.peer for collective in process.collectives.values()}

    def waits_for_a_result(collective: Collective) -> bool:
        if collective.operation in ("send", marks.WAIT_FOR_WORK):
            return False
        return collective.group is None or not peers.isdisjoint(collective.group.ranks)

    waits = passes.collectives(table.timeline, process, waits_for_a_result)
    waits &= table.timeline.activity == marks.OTHER
    fills = np.count_nonzero(any_between(waits, opens, np.append(opens[1:], len(waits))))
    if fills <= 1:  # One may be the job's last barrier.
        return math.inf
    return len(opens) / int(fills)


def _among_the_micro_batches(table: StepTable, calls: Mask, first_calls: Mask) -> Mask:
    """Return the segments from each step's first model call to its last call or backward."""
    timeline = table.timeline
    work = calls | (timeline.begins(marks.BACKWARD) & ~table.validation)
    is_working = np.isin(timeline.activity, (*MODEL, marks.BACKWARD)) & ~table.validation
    has_begun = latest(first_calls, first_calls)
    among: Mask = has_begun & (upcoming(work, ~first_calls) | is_working)
    return among


def _in_each_step_ms(table: StepTable, segments: Mask) -> Floats:
    at = np.flatnonzero(segments)
    return sum_between(table.steps.edges, at, table.duration_us[at])[table.timed] / 1000  # type: ignore[arg-type]
