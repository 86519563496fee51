"""Holds what this process has recorded and not yet written: each thread's marks, and notes."""

from __future__ import annotations

import functools
import itertools
import os
import socket
import sys
import time
from _thread import get_ident, get_native_id
from collections.abc import Callable
from typing import Any, Protocol

from whyidle import journal
from whyidle.journal import marks
from whyidle.probe.stall_alert import PauseSignal
from whyidle.probe.writer import BackgroundWriter

_MARK_CELLS = journal.COLUMNS[journal.MARKS]


class DeviceTimer(Protocol):
    """What a thread needs from the device clock, which cannot be imported without torch."""

    def record_event(self, mark_index: int, host_us: int, code: int, key: int) -> None: ...
    def resolve(self) -> None: ...
    def read_now(self) -> None: ...
    def resolve_at_exit(self) -> None: ...


class ThreadRecord:
    """One thread's unwritten rows and current state. Only that thread adds marks to it."""

    def __init__(self, number: int) -> None:
        self.number = number  # Identifies the thread in the journal.
        self.ident = get_ident()
        self.native_id = get_native_id()
        self.activity = marks.OTHER
        self.mark_count = 0
        # Until then a call that repeats may take a quick path.
        self.due_ns = 0
        self.is_followed = False  # A device's clock or a limit hears of each mark, through `mark`.
        self.device_clock: DeviceTimer | None = None  # Only the training thread has one.

        # The rows of the journal's tables, end to end.
        self.marks: list[int] = []  # Their times are in nanoseconds until they are taken.
        self.device_times: list[int] = []
        self.samples: list[int] = []  # The sampler's thread appends to this one.
        self.fetches: list[int] = []
        self._written_marks = 0
        self._last_taken_mark = [0]
        self._flushes = 0

        # The hooks' state. It is kept here, where it costs them no further lookup.
        self.is_fetching = False
        self.fetch_count = 0  # Of those that were measured.
        self.fetches_to_skip = 0  # This many upcoming fetches need not be measured.
        self.fetches_to_measure = 0  # This many must be.
        self.stall_ns = 0  # A longer wait for a batch is unusual.
        self.preempted_us = 0.0  # The longest that a recent fetch has waited for a core.
        self.passing_ident = 0  # `ident` while submodules need no look, until the next `mark`.
        self.extra_event_due_ns = 0  # 0 if none is scheduled.
        self.graph_nodes = 0  # Autograd's node count after the last model call or backward.
        self.input_elements = 0  # Of the model call under way.
        # What ended last: an optimizer's key, 0 for a backward pass, -1 for a call with gradients.
        self.last_pass = -1
        self.observer: Callable[..., None] | None = None  # Hears of each mark of a sampled step.

    def mark(self, subject: int, flags: int = 0, key: int = 0, size: int = 0) -> None:
        if self.observer is not None:
            self.observer(self, subject, flags, key, size)
        self.passing_ident = 0
        now_ns = recorder.clock_ns()
        index = self.mark_count
        code = self.activity | subject << marks.SUBJECT_SHIFT | flags
        # No call between these two lines, so no signal handler can put them out of step.
        self.marks += (now_ns, code, key, size)
        self.mark_count = index + 1
        if self.device_clock is not None:
            self.device_clock.record_event(index, now_ns // 1000, code, key)

    @property
    def last_mark_us(self) -> int:
        return (self.marks[-_MARK_CELLS:] or self._last_taken_mark)[0] // 1000

    def resolve_events(self) -> None:
        if self.device_clock is not None:
            self.device_clock.resolve()

    def take_blocks(self, may_hold_back: bool) -> bytes:
        """Encode the rows that are due to be written, and forget them.

        Marks say where a job is, so they always go. The other tables are cheaper in larger blocks.
        """
        self._flushes += 1
        holds_back = may_hold_back and self.marks and self._flushes % journal.FLUSHES_PER_TABLE
        other_tables = {}
        if not holds_back:
            other_tables[journal.DEVICE_TIMES] = _take(self.device_times)
            other_tables[journal.SAMPLES] = _take(self.samples)
            other_tables[journal.FETCHES] = _take(self.fetches)
        # Marks are taken last, so that every mark which the others refer to is written with them.
        mark_cells = self._take_marks()

        blocks = []
        if mark_cells:
            blocks.append(
                journal.table(journal.MARKS, self.number, self._written_marks, mark_cells)
            )
            self._written_marks += len(mark_cells) // _MARK_CELLS
        for kind, cells in other_tables.items():
            if cells:
                blocks.append(journal.table(kind, self.number, 0, cells))
        return b"".join(blocks)

    def _take_marks(self) -> list[int]:
        cells = self.marks[:]
        self._last_taken_mark = cells[-_MARK_CELLS:] or self._last_taken_mark
        del self.marks[: len(cells)]
        # In bulk, since a single division takes the job's thread five times what the clock does.
        cells[::_MARK_CELLS] = [time_ns // 1000 for time_ns in cells[::_MARK_CELLS]]
        return cells


def _take(items: list[Any]) -> list[Any]:
    """Remove and return the items of a list that another thread appends to."""
    taken = items[:]
    del items[: len(taken)]
    return taken


class Recorder:
    """Collects a process's notes and its threads' records, and passes them to the writer."""

    def __init__(self) -> None:
        self.clock_ns = time.perf_counter_ns
        self.threads: dict[int, ThreadRecord] = {}  # By threading.get_ident().
        self.thread_type = ThreadRecord
        self.has_quick_paths = True
        self.periodic_work: list[Callable[[], None]] = []  # For the thread that writes.
        self._header_fields: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        """Forget everything but the hooks, as a forked child must."""
        self.threads.clear()
        # The training thread, which wrappers try before `threads`. Until there is one, nobody's.
        self.trainer = ThreadRecord(0)
        self.trainer.ident = 0
        self.is_worker = False
        self._notes: list[bytes | Callable[[], bytes]] = []
        self._keys: dict[tuple[str, str], int] = {}
        self.new_key = itertools.count(1).__next__  # Atomic, unlike adding to a number.
        self.pause_signal = PauseSignal()
        self._writer = BackgroundWriter(self._header, self._take_blocks, self._after_each_period)

    def describe(self, **fields: Any) -> None:
        """Add to the journal's header, here and in children forked later."""
        self._header_fields.update(fields)

    @property
    def started_unix_s(self) -> float:
        """Return when the probe was activated in this process, or in the one that forked it."""
        return float(self._header_fields.get("started_unix_s", 0))

    def note(self, name: str, /, **fields: Any) -> None:
        self._notes.append(journal.note(name, **fields))

    def note_a_reading(self, name: str, /, **fields: float | str | None) -> None:
        """As `note`, for one that steps repeat. The writer encodes those, with warm caches."""
        self._notes.append(functools.partial(journal.note, name, **fields))

    def key_of(self, kind: str, name: str) -> int:
        """Return the key by which marks refer to a name. A note defines it on first use."""
        key = self._keys.get((kind, name))
        if key is None:
            key = self._keys[kind, name] = self.new_key()
            self.note(kind, key=key, title=name)
        return key

    def current_thread(self) -> ThreadRecord | None:
        """Return the calling thread's record, or None in a loader worker, which makes no marks."""
        thread = self.threads.get(get_ident())
        if thread is None and not in_loader_worker():
            return self._add_thread()
        if self.is_worker:
            return None
        return thread

    def current_worker_thread(self) -> ThreadRecord:
        """Return the calling thread's record in a loader worker, for its fetches and samples."""
        if not self.is_worker:
            self.is_worker = True
            self.note("is_worker")  # Not in the header, which a spawned one may have written.
        thread = self.threads.get(get_ident()) or self._add_thread()
        thread.activity = marks.INPUT  # So that no hook takes a transform for a model.
        return thread

    def _add_thread(self) -> ThreadRecord:
        thread = self.threads[get_ident()] = self.thread_type(self.new_key())
        self._writer.start()
        return thread

    def flush(self) -> None:
        self._writer.flush()

    def _header(self) -> dict[str, Any]:
        return {
            **self._header_fields,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "unix_s": time.time(),
            "clock_us": self.clock_ns() // 1000,
        }

    def _after_each_period(self) -> None:
        self.pause_signal.check(sum(thread.mark_count for thread in list(self.threads.values())))
        for work in self.periodic_work:
            work()

    def _take_blocks(self, may_hold_back: bool) -> bytes:
        tables = [thread.take_blocks(may_hold_back) for thread in list(self.threads.values())]
        notes = [note() if callable(note) else note for note in _take(self._notes)]
        return b"".join(notes + tables)


def in_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


recorder = Recorder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recorder.reset)
