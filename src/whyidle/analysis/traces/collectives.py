"""What is kept of one device's collectives, so that they can be compared with its peers'."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.routed_calls import RoutedCalls
from whyidle.analysis.traces import names
from whyidle.analysis.traces.blame import blame_at
from whyidle.analysis.traces.inputs import tensors_of
from whyidle.analysis.traces.intervals import EMPTY, Intervals
from whyidle.analysis.traces.launches import Launches
from whyidle.analysis.traces.messages import SEND_OR_RECV, Carried, find_carried
from whyidle.analysis.traces.steps import TracedStepEdges
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective, ProcessGroup

NO_STEP = -1
# A kind's line is looked up for this many of its calls.
BLAMED_CALLS = 20
# Policy: each look-up passes over the whole trace. Only sends to very many peers make more kinds.
MOST_BLAMED_KINDS = 256
# Policy: a send that is this much smaller than the largest holds a shape or labels.
MIN_ACTIVATION_SHARE = 0.5


@dataclass(frozen=True)
class HandOvers:
    """The sends and receives of a rank that makes some in every step, as a pipeline's stages do."""

    is_known: bool  # The trace has their peers.
    fed_by: int | None = None  # None for a first stage.
    peers: frozenset[int] = frozenset()
    microbatches: float = 0.0  # The activations that it passes on in a step.


@dataclass(frozen=True)
class TracedCollectives:
    """A device's communication kernels, in the order of their launches."""

    step: Ints  # The number of the step that launched it, or NO_STEP.
    kind: Ints  # An index into `kinds`.
    start_us: Floats
    end_us: Floats
    size_bytes: Floats
    kinds: list[Collective]
    kind_in_forward: list[bool]
    exposed: Intervals  # When they ran, and no compute kernel did.
    routed: RoutedCalls | None
    hand_overs: HandOvers | None
    tokens: dict[int, int]  # By step.
    ddp_syncs_per_update: float


def measure_collectives(
    launches: Launches,
    step_edges: TracedStepEdges,
    edges_us: Floats,
    exposed: Intervals,
    phases: dict[str, Intervals],
) -> TracedCollectives | None:
    """Return the collectives between `edges_us`, which leave start-up out."""
    work = launches.work
    kernels = np.flatnonzero(launches.communicates)
    kernels = kernels[np.argsort(launches.launched_us[kernels], kind="stable")]
    step = _steps_at(launches.launched_us[kernels], step_edges, len(edges_us) - 1)
    is_inside = (work.end_us[kernels] > edges_us[0]) & (work.start_us[kernels] < edges_us[-1])
    is_kept = is_inside | (step != NO_STEP)
    if not is_kept.any():
        return None
    everything = find_carried(launches, kernels)
    carried = [everything[row] for row in np.flatnonzero(is_kept)]
    kernels = kernels[is_kept]
    step = step[is_kept]
    launched_us = launches.launched_us[kernels]
    in_forward = _covers(phases.get("forward", EMPTY), launched_us).tolist()
    operations = _operations(launches, carried, launched_us)

    rows_by_kind: dict[tuple[str, ProcessGroup | None, int | None, bool], list[int]]
    rows_by_kind = defaultdict(list)
    for row, each in enumerate(carried):
        rows_by_kind[operations[row], each.group, each.peer, in_forward[row]].append(row)
    kind = np.zeros(len(kernels), dtype=int)
    kinds = []
    for number, ((operation, group, peer, _), rows) in enumerate(rows_by_kind.items()):
        kind[rows] = number
        where = None
        if number < MOST_BLAMED_KINDS:
            where = blame_at(launches, launched_us[rows[-BLAMED_CALLS:]]).where
        kinds.append(Collective(operation, where, group, peer))
    start_us = work.start_us[kernels]
    reduces_gradients = np.array(operations) == marks.DDP_GRADIENTS
    return TracedCollectives(
        step=step,
        kind=kind,
        start_us=start_us,
        end_us=work.end_us[kernels],
        size_bytes=np.array([each.size_bytes for each in carried], dtype=float),
        kinds=kinds,
        kind_in_forward=[is_forward for *_, is_forward in rows_by_kind],
        exposed=exposed,
        routed=_routed(carried, step, kind, kinds, start_us - exposed.before(start_us)),
        hand_overs=_hand_overs(carried, step, len(edges_us) - 1),
        tokens=_tokens(launches, step_edges),
        ddp_syncs_per_update=_syncs_per_update(launches, launched_us[reduces_gradients]),
    )


def _steps_at(host_us: Floats, step_edges: TracedStepEdges, last_count: int) -> Ints:
    """Return the number of the step at each time, if that is one of the last so many."""
    numbers = np.concatenate(([NO_STEP], step_edges.numbers, [NO_STEP]))
    numbers[: -last_count - 1] = NO_STEP
    return numbers[np.searchsorted(step_edges.edges_us, host_us, "right")]


def _covers(intervals: Intervals, times_us: Floats) -> Mask:
    begun = np.searchsorted(intervals.start_us, times_us, "right")
    return np.append(-np.inf, intervals.end_us)[begun] > times_us


def _operations(launches: Launches, carried: list[Carried], launched_us: Floats) -> list[str]:
    """Return the kernels' operations, with DDP's and FSDP's named as they are in a run."""
    ranges = launches.trace.ranges

    def inside(pattern: str) -> list[bool]:
        intervals = Intervals.of(ranges, launches.names.match(ranges, pattern))
        return list(_covers(intervals, launched_us))

    operations = [each.operation for each in carried]
    renamed = [
        (names.FSDP, "all_gather", marks.FSDP_GATHER),
        (names.FSDP, "reduce_scatter", marks.FSDP_REDUCE),
    ]
    if launches.names.match(ranges, names.DDP_FORWARD).any():
        renamed.append((names.GRADIENT_IS_READY, "all_reduce", marks.DDP_GRADIENTS))
    for pattern, operation, name in renamed:
        if operation in operations:
            for row in np.flatnonzero(inside(pattern)):
                if operations[row] == operation:
                    operations[row] = name
    return operations


def _routed(
    carried: list[Carried], step: Ints, kind: Ints, kinds: list[Collective], own_so_far_us: Floats
) -> RoutedCalls | None:
    at = [row for row, each in enumerate(carried) if each.rows and step[row] != NO_STEP]
    if not at:
        return None
    received, sent = np.array([carried[row].rows for row in at]).T
    work_us = np.diff(own_so_far_us[at], append=own_so_far_us[at[-1]]).clip(min=0)
    return RoutedCalls(step[at], kind[at], received, sent, work_us, kinds)


def _hand_overs(carried: list[Carried], step: Ints, step_count: int) -> HandOvers | None:
    rows = [row for row, each in enumerate(carried) if step[row] != NO_STEP]
    rows = [row for row in rows if carried[row].operation in (*marks.POINT_TO_POINT, SEND_OR_RECV)]
    if len(set(step[rows].tolist())) < step_count:
        return None
    calls = [carried[row] for row in rows]
    if calls[0].is_two_way:  # Around a ring, as in ring attention, all ranks begin alike.
        return None
    peers = {each.peer for each in calls if each.peer is not None}
    if any(each.peer is None for each in calls):
        return HandOvers(is_known=False)
    fed_by = None
    if calls[0].operation == "recv":
        fed_by = calls[0].peer
    sends = [each for each in calls if each.operation == "send" and each.peer != fed_by]
    # A two-way batch holds an activation and a gradient of its size.
    sizes = [each.size_bytes / (1 + each.is_two_way) for each in sends]
    least_bytes = MIN_ACTIVATION_SHARE * max(sizes, default=0)
    activations = sum(size >= least_bytes for size in sizes)
    return HandOvers(True, fed_by, frozenset(peers), activations / step_count)


def _syncs_per_update(launches: Launches, reduced_us: Floats) -> float:
    """Return how many backward passes reduce gradients before each update, or 0 if unknown."""
    if not len(reduced_us):
        return 0.0
    ranges = launches.trace.ranges
    forwards_us = ranges.start_us[launches.names.match(ranges, names.DDP_FORWARD)]
    updates_us = ranges.start_us[launches.names.match(ranges, names.OPTIMIZER)]
    reduced_us = reduced_us[reduced_us < updates_us.max(initial=0)]
    passes = np.unique(np.searchsorted(forwards_us, reduced_us))
    return len(passes) / max(len(np.unique(np.searchsorted(updates_us, reduced_us))), 1)


def _tokens(launches: Launches, step_edges: TracedStepEdges) -> dict[int, int]:
    """Return the ids that each step looks up in the largest embedding table."""
    trace = launches.trace
    lookups = trace.ranges[launches.names.match(trace.ranges, names.EMBEDDING)]
    steps = _steps_at(lookups.start_us, step_edges, len(step_edges))
    by_table: dict[int, Counter[int]] = defaultdict(Counter)
    for (step, inputs), calls in Counter(zip(steps, lookups.inputs, strict=True)).items():
        tensors = tensors_of(trace.inputs[inputs])
        if len(tensors) > 1:
            by_table[tensors[0].shape[0]][int(step)] += calls * math.prod(tensors[1].shape)
    return dict(by_table.get(max(by_table, default=0), {}))
