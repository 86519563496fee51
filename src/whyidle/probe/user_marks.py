"""Records the job's own marks: whyidle.step(), whyidle.span() and a notebook's pauses."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, SupportsInt

from whyidle.journal import marks
from whyidle.probe import exit_handlers
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import ThreadRecord, recorder

_guard = Guard("whyidle.step() and whyidle.span()")
_MAX_COUNT = 2**31 - 1


def _current_thread() -> ThreadRecord | None:
    exit_handlers.install()
    return recorder.current_thread()


def _mark(subject: int, flags: int = 0, key: int = 0, size: int = 0) -> None:
    thread = _current_thread()
    if thread is not None:
        thread.mark(subject, flags, key, size)
        thread.resolve_events()


def _as_count(value: SupportsInt | None) -> int:
    # Reading a device tensor would wait for the device.
    if value is None or not getattr(value, "is_cpu", True):
        return 0
    return min(max(int(value), 0), _MAX_COUNT)


class _Block:
    """A context manager that pickles as it would without the probe, since a job may store one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return contextlib.nullcontext, ()


class Step(_Block):
    """Marks a step when it is created, and its end if it is used in a `with` statement."""

    def __init__(self, samples: SupportsInt | None, tokens: SupportsInt | None) -> None:
        _guard.run(self._record, samples, tokens)

    def _record(self, samples: SupportsInt | None, tokens: SupportsInt | None) -> None:
        _mark(marks.STEP, 0, _as_count(tokens), _as_count(samples))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _guard.run(_mark, marks.STEP, marks.END)


class Span(_Block):
    """Marks the start and the end of a named block. One object may be entered many times."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open: list[tuple[ThreadRecord, int, int, int] | None] = []  # What `_begin` returned.

    def __enter__(self) -> None:
        self._open.append(_guard.run(self._begin))

    def __exit__(self, *exception: object) -> None:
        if not self._open:
            return
        begun = self._open.pop()
        if begun is not None:
            thread, outer_activity, subject, key = begun
            thread.activity = outer_activity
            _guard.run(_mark, subject, marks.END, key)

    def _begin(self) -> tuple[ThreadRecord, int, int, int] | None:
        thread = _current_thread()
        if thread is None:
            return None
        name = str(self._name)
        outer_activity = thread.activity
        subject = marks.SPAN_ACTIVITIES.get(name, marks.SPAN)
        key = recorder.key_of("span", name)
        if subject == outer_activity:
            return None
        flags = marks.WEIGHTS
        torch = sys.modules.get("torch")
        if torch and torch.is_grad_enabled():
            flags |= marks.GRAD
        if subject != marks.SPAN:
            thread.activity = subject
        thread.mark(subject, flags, key)
        return thread, outer_activity, subject, key


def _cell_ended(_result: object = None) -> None:
    _guard.run(_mark, marks.BREAK)


def skip_pauses_between_cells() -> None:
    """In IPython, mark the end of each cell, so that the wait for the next is not counted."""
    ipython = sys.modules.get("IPython")
    if not ipython:
        return
    shell = ipython.get_ipython()
    if shell is not None and _cell_ended not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _cell_ended)
