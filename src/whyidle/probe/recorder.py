"""What this process has recorded and not yet written: a lane of marks per thread, and notes."""

from __future__ import annotations

import itertools
import os
import socket
import sys
import time
from _thread import get_ident, get_native_id
from typing import Any, Protocol

from whyidle import journal
from whyidle.journal import marks
from whyidle.probe.pause_signal import Stillness
from whyidle.probe.writer import Output


class Events(Protocol):
    def stamp(self, mark_index: int, host_us: int) -> None: ...
    def resolve(self) -> None: ...
    def resolve_at_exit(self) -> None: ...


class Lane:
    """One thread's timeline. Only that thread appends to it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.thread_id = get_native_id()
        self.activity = marks.OTHER
        self.is_fetching = False
        self.ticks_left = self.tick_due_ns = 0  # Not due at all while it is 0.
        self.count = self.now_us = 0  # Of its marks, and the latest one's time.
        self.quick_fetches = 0  # So many more need not be looked into.
        self.careful_fetches = 0  # So many more must be.
        self.marks: list[int] = []
        self.stamps: list[int] = []
        self.samples: list[int] = []  # The sampler appends to this one.
        self.fetches: list[int] = []
        self.written = self._flushes = 0
        self.graph_nodes = 0
        self.input_elements = 0  # Of the model call under way.
        self.events: Events | None = None  # The training thread alone has them.

    def mark(self, subject: int, flags: int = 0, key: int = 0, size: int = 0) -> None:
        now_us = self.now_us = recorder.clock_ns() // 1000
        index = self.count
        # No call between these two lines, so no signal handler can put them out of step.
        self.marks += (now_us, self.activity | subject << marks.SUBJECT_SHIFT | flags, key, size)
        self.count = index + 1
        if self.events is not None:
            self.events.stamp(index, now_us)

    def resolve_events(self) -> None:
        if self.events is not None:
            self.events.resolve()

    def take_blocks(self, may_hold_back: bool) -> bytes:
        """Marks say where a job is, so they go at once. The rest is cheaper in larger blocks."""
        self._flushes += 1
        holds = may_hold_back and self.marks and self._flushes % journal.FLUSHES_PER_TABLE
        # Marks last, so that every mark which the others refer to is written with them.
        others_first = ([], [], []) if holds else (self.stamps, self.samples, self.fetches)
        stamps, samples, fetches, cells = map(_take, (*others_first, self.marks))
        data = journal.table(journal.MARKS, self.number, self.written, cells) if cells else b""
        self.written += len(cells) // journal.COLUMNS[journal.MARKS]
        others = (journal.STAMPS, stamps), (journal.SAMPLES, samples), (journal.FETCHES, fetches)
        return data + b"".join(journal.table(kind, self.number, 0, x) for kind, x in others if x)


def _take(items: list[Any]) -> list[Any]:
    """Empty a list that another thread appends to."""
    taken = items[:]
    del items[: len(taken)]
    return taken


class Recorder:
    def __init__(self) -> None:
        self.clock_ns = time.perf_counter_ns
        self.lanes: dict[int, Lane] = {}
        self._facts: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        """Forget everything but the hooks, as a forked child must."""
        self.lanes.clear()
        self.is_worker = False
        self._notes: list[bytes] = []
        self._keys: dict[tuple[str, str], int] = {}
        self.new_key = itertools.count(1).__next__  # Atomic, unlike adding to a number.
        self.stillness = Stillness()
        self._output = Output(self._header, self._take_blocks, self._look_for_stillness)

    def describe(self, **facts: Any) -> None:
        """Add to the journal's header, here and in children forked later."""
        self._facts.update(facts)

    def note(self, name: str, /, **fields: Any) -> None:
        self._notes.append(journal.note(name, **fields))

    def key_of(self, kind: str, name: str) -> int:
        key = self._keys.get((kind, name))
        if key is None:
            key = self._keys[kind, name] = self.new_key()
            self.note(kind, key=key, title=name)
        return key

    def lane(self) -> Lane | None:
        """The calling thread's lane for marks. A loader's worker makes none."""
        lane = self.lanes.get(get_ident())
        if lane is None and not in_loader_worker():
            return self._new_lane()
        return None if self.is_worker else lane

    def worker_lane(self) -> Lane:
        if not self.is_worker:
            self.is_worker = True
            self.note("is_worker")  # Not in the header, which a spawned one may have written.
        lane = self.lanes.get(get_ident()) or self._new_lane()
        lane.activity = marks.INPUT  # So that no hook takes a transform for a model.
        return lane

    def _new_lane(self) -> Lane:
        lane = self.lanes[get_ident()] = Lane(self.new_key())
        self._output.keep_flushing()
        return lane

    def flush(self) -> None:
        self._output.flush()

    def _header(self) -> dict[str, Any]:
        return {
            **self._facts,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "unix_s": time.time(),
            "clock_us": self.clock_ns() // 1000,
        }

    def _look_for_stillness(self) -> None:
        self.stillness.look(sum(lane.count for lane in list(self.lanes.values())))

    def _take_blocks(self, may_hold_back: bool) -> bytes:
        tables = [lane.take_blocks(may_hold_back) for lane in list(self.lanes.values())]
        return b"".join(_take(self._notes) + tables)


def in_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


recorder = Recorder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recorder.reset)
