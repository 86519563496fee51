"""Nests a trace's operators, and charges each kernel to the one that launched it."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from whyidle.analysis.model.trace_scopes import ScopeFinder
from whyidle.analysis.traces import names
from whyidle.analysis.traces.flops import MAX_DEPTH
from whyidle.analysis.traces.grouping import rows_by
from whyidle.analysis.traces.inputs import decode_inputs
from whyidle.analysis.traces.launches import Launches
from whyidle.model.arrays import Ints
from whyidle.model.operators import OperatorEvent, Scope
from whyidle.model.trace import Ranges, Trace

# Before the name of a kernel that no operator launched. It makes that an operator of its own.
KERNEL_PREFIX = "kernel::"
_FRAME, _RANGE, _KERNEL = range(3)
# Each thread counts its sequence numbers from 0, so they are moved this far apart.
_NUMBERS_PER_THREAD = 1 << 40
# A policy: threads that run forward are compared in pairs, and a few steps have no more than this.
MOST_MAKERS = 64


@dataclass
class _Span:
    """A range or a kernel, with the ranges and kernels that it holds."""

    name: str
    scope: Scope
    own_us: float
    row: int | None  # Into the trace's ranges. A kernel has none.
    children: list[_Span] = field(default_factory=list)


def operator_events(trace: Trace, device: int | None) -> list[OperatorEvent]:
    """Return the trace's operators. A kernel that none launched is an event of its own."""
    launches = Launches(trace, device)
    finder = ScopeFinder()
    roots = _nest(launches, finder)
    scopes = finder.finish()
    ranges = trace.ranges
    inputs = ranges.inputs.tolist()
    is_a_node = (ranges.forward_thread > 0) | launches.names.match(ranges, names.NODE)
    is_the_loaders = launches.names.match(ranges, names.LOADER)
    numbers = _distinct_sequence_numbers(ranges).tolist()
    decode = functools.cache(lambda number: decode_inputs(trace.inputs[number]))
    events = []
    pending = [(span, 0) for span in reversed(roots)]
    while pending:
        span, depth = pending.pop()
        own_us = max(span.own_us, 0)
        if span.row is None:
            events.append(OperatorEvent(span.name, depth, own_us, scopes[span.scope]))
            continue
        if is_the_loaders[span.row]:
            continue
        shapes, dtype, arguments = decode(inputs[span.row])
        events.append(
            OperatorEvent(
                name=span.name,
                depth=depth,
                own_us=own_us,
                scope=scopes[span.scope],
                shapes=shapes,
                dtype=dtype,
                arguments=arguments,
                sequence_number=numbers[span.row],
                is_a_node=bool(is_a_node[span.row]),
            )
        )
        pending += [(child, min(depth + 1, MAX_DEPTH)) for child in reversed(span.children)]
    return events


def _nest(launches: Launches, finder: ScopeFinder) -> list[_Span]:
    """Return the outermost spans of all threads, in the order in which they began."""
    trace = launches.trace
    texts = trace.names
    ranges = trace.ranges
    # A step holds the loop's thread and not backward's, which would then follow the optimizer.
    is_left_out = launches.names.match(ranges, f"{names.STEP}|{names.MODULE}").tolist()
    is_an_operator = launches.names.match(ranges, names.KNOWN_OPERATOR).tolist()
    stacks = ranges.key.tolist()
    kernel_us = launches.work.duration_us.tolist()
    roots: list[_Span] = []
    threads: dict[int, list[tuple[float, Scope, _Span | None]]] = defaultdict(list)
    for start_us, end_us, track, name, sort, row in _in_order(launches):
        enclosing = threads[track]
        # By its middle, since rounding can make an event overlap the one before it.
        while enclosing and enclosing[-1][0] <= (start_us + end_us) / 2:
            enclosing.pop()
        scope = Scope()
        parent = None
        if enclosing:
            _, scope, parent = enclosing[-1]
        siblings = roots
        if parent:
            siblings = parent.children
        if sort == _KERNEL:
            if parent and parent.row is not None and is_an_operator[parent.row]:
                parent.own_us += kernel_us[row]
            else:
                siblings.append(_Span(KERNEL_PREFIX + texts[name], scope, kernel_us[row], None))
            continue
        scope = finder.enter(scope, texts[name])
        if sort == _FRAME or is_left_out[row]:
            enclosing.append((end_us, scope, parent))
            continue
        if stacks[row]:
            scope = finder.enter(scope, texts[stacks[row]])
        span = _Span(texts[name], scope, 0.0, row)
        if launches.device is None:
            span.own_us = end_us - start_us
            if parent:
                parent.own_us -= span.own_us
        siblings.append(span)
        enclosing.append((end_us, scope, span))
    return roots


def _in_order(launches: Launches) -> list[tuple[float, float, int, int, int, int]]:
    """Return frames, ranges and kernels by their start on the host, the outer ones first."""
    trace = launches.trace
    work = launches.work
    calls = trace.calls
    launched_us = launches.of_the_call((calls.start_us + calls.end_us) / 2, work.start_us)
    tracks = launches.of_the_call(calls.track.astype(float), np.full(len(work), -1.0)).astype(int)
    counts = (len(trace.frames), len(trace.ranges), len(work))
    columns = (
        np.concatenate([trace.frames.start_us, trace.ranges.start_us, launched_us]),
        np.concatenate([trace.frames.end_us, trace.ranges.end_us, launched_us]),
        np.concatenate([trace.frames.track, trace.ranges.track, tracks]),
        np.concatenate([trace.frames.name, trace.ranges.name, work.name]),
        np.repeat([_FRAME, _RANGE, _KERNEL], counts),
        np.concatenate([np.arange(count) for count in counts]),
    )
    order = np.lexsort((-columns[1], columns[0]))
    return list(zip(*(column[order].tolist() for column in columns), strict=True))


def _distinct_sequence_numbers(ranges: Ranges) -> Ints:
    """Return numbers that no two threads share. Checkpointing runs forward on backward's thread.

    A node names its maker by a number that the trace gives to no thread, so the maker is taken
    to be the thread that shares the most sequence numbers with its nodes.
    """
    numbers = ranges.sequence_number
    is_numbered = (numbers >= 0) & (numbers < _NUMBERS_PER_THREAD)
    is_a_maker = is_numbered & (ranges.forward_thread <= 0)
    by_track = rows_by(ranges.track[is_a_maker])
    busiest = sorted(by_track, key=lambda track: -len(by_track[track]))[:MOST_MAKERS]
    made = {track: numbers[is_a_maker][by_track[track]] for track in sorted(busiest)}
    makers = ranges.track.astype(np.int64)
    for thread in np.unique(ranges.forward_thread[is_numbered & ~is_a_maker])[:MOST_MAKERS]:
        nodes = ranges.forward_thread == thread
        shared = {track: np.isin(numbers[nodes], own).sum() for track, own in made.items()}
        makers[nodes] = max(shared, key=shared.__getitem__, default=0)
    return np.where(is_numbered, numbers + makers * _NUMBERS_PER_THREAD, -1)
