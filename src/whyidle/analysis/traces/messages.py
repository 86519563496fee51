"""Works out what each of a device's communication kernels carries, and for which group."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.grouping import NO_ROWS, rows_by
from whyidle.analysis.traces.inputs import tensors_of
from whyidle.analysis.traces.launches import Launches
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints
from whyidle.model.process import ProcessGroup
from whyidle.model.trace import Events, Message

# NCCL's kernel for both pipelines and all-to-alls, where nothing says which it serves.
SEND_OR_RECV = "SendRecv"
UNKNOWN = "collectives"

# The first that matches counts. Each release and library spells them in its own way.
_OPERATIONS = {
    "barrier": "barrier",
    "all_?reduce|cross_device_reduce": "all_reduce",
    "reduce_?scatter": "reduce_scatter",
    "all_?gather": "all_gather",
    "all_?to_?all": "all_to_all",
    "broadcast": "broadcast",
    "sendrecv": SEND_OR_RECV,
    "send": "send",
    "recv": "recv",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


@dataclass(frozen=True)
class Carried:
    """What one kernel carries."""

    operation: str
    size_bytes: float = 0.0
    group: ProcessGroup | None = None
    peer: int | None = None
    rows: tuple[int, int] | None = None  # Received and sent, if it is an all-to-all.
    is_two_way: bool = False  # It is a batch that both sends and receives.


@functools.lru_cache(maxsize=1024)
def _operation_in(text: str) -> str:
    found = (name for pattern, name in _OPERATIONS.items() if re.search(pattern, text, re.I))
    return next(found, UNKNOWN)


def find_carried(launches: Launches, kernels: Ints) -> list[Carried]:
    """Describe these kernels by the profiler's metadata, or else by shapes, or else by name."""
    trace = launches.trace
    work = launches.work
    launched_us = launches.launched_us[kernels]
    threads = np.append(trace.calls.track, -1)[launches.call[kernels]]
    messages = _messages_of(trace.messages, work.key[kernels], launched_us, threads)
    around = []
    for pattern in (names.NCCL_CALL, names.C10D_CALL):
        ranges = trace.ranges[launches.names.match(trace.ranges, pattern)]
        rows = _enclosing(ranges, launched_us, threads)
        around.append([np.append(column, 0)[rows] for column in (ranges.name, ranges.inputs)])
    (nccl_names, nccl_inputs), (c10d_names, c10d_inputs) = around

    @functools.cache
    def by_shapes(kernel: int, nccl: int, c10d: int, nccl_input: int, c10d_input: int) -> Carried:
        operations = (_operation_in(trace.names[name]) for name in (nccl, c10d, kernel))
        operation = next((each for each in operations if each != UNKNOWN), UNKNOWN)
        given = tensors_of(trace.inputs[c10d_input])
        tensors = given + tensors_of(trace.inputs[nccl_input])
        rows = None
        if operation == "all_to_all" and len(given) > 1 and len(given[0].shape) > 1:
            rows = given[0].shape[0], given[1].shape[0]
        size_bytes = max((tensor.size_bytes for tensor in tensors), default=0)
        return Carried(operation, size_bytes, rows=rows)

    columns = (work.name[kernels], nccl_names, c10d_names, nccl_inputs, c10d_inputs)
    shaped = map(by_shapes, *(column.tolist() for column in columns))
    return list(map(_with_messages, shaped, messages))


def _with_messages(carried: Carried, messages: list[Message]) -> Carried:
    if not messages:
        return carried
    operations = [_operation_in(message.operation) for message in messages]
    # Of a batch that sends and receives, the send shows which way the stage faces.
    first = 0
    if "send" in operations:
        first = operations.index("send")
    if operations[first] != UNKNOWN:
        carried = replace(carried, operation=operations[first])
    return replace(
        carried,
        size_bytes=sum(message.size_bytes for message in messages) or carried.size_bytes,
        group=messages[first].group,
        peer=messages[first].peer,
        rows=messages[first].rows or carried.rows,
        is_two_way=set(marks.POINT_TO_POINT) <= set(operations),
    )


def _messages_of(
    messages: list[Message], keys: Ints, launched_us: Floats, threads: Ints
) -> list[list[Message]]:
    """Return each kernel's messages: those of the call that launched it, or else its own.

    The sends and receives of a batch launch nothing. Their one kernel is the thread's next.
    """
    found: list[list[Message]] = [[] for _ in keys]
    on_the_host = [each for each in messages if not each.key]
    by_thread = rows_by(np.array([each.track for each in on_the_host]))
    for thread, rows in rows_by(threads).items():
        rows = rows[np.argsort(launched_us[rows], kind="stable")]
        on_the_thread = [on_the_host[at] for at in by_thread.get(thread, NO_ROWS).tolist()]
        following = np.searchsorted(launched_us[rows], [each.start_us for each in on_the_thread])
        for message, position in zip(on_the_thread, following.tolist(), strict=True):
            if position == len(rows):
                continue
            row = rows[position]
            if message.operation in marks.POINT_TO_POINT:
                found[row].append(message)
            elif launched_us[row] <= message.end_us and _operation_in(message.operation) != UNKNOWN:
                found[row] = [message]
    own = {message.key: [message] for message in messages if message.key}
    return [each or own.get(key, []) for each, key in zip(found, keys.tolist(), strict=True)]


def _enclosing(ranges: Events, times_us: Floats, threads: Ints) -> Ints:
    """Return the last range that each time's thread began, or -1 if it had ended by then."""
    found = np.full(len(times_us), -1)
    asked_by_thread = rows_by(threads)
    for thread, rows in rows_by(ranges.track).items():
        asked = asked_by_thread.get(thread, NO_ROWS)
        last = np.searchsorted(ranges.start_us[rows], times_us[asked], "right") - 1
        is_inside = (last >= 0) & (times_us[asked] <= ranges.end_us[rows[last]])
        found[asked[is_inside]] = rows[last[is_inside]]
    return found
