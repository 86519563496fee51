"""What the job says of itself: whyidle.step(), whyidle.span() and a notebook's pauses."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, SupportsInt

from whyidle.journal import marks
from whyidle.probe import exit_handlers
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import Lane, recorder

_guard = Guard("whyidle.step() and whyidle.span()")
_LARGEST_COUNT = 2**31 - 1


def _lane() -> Lane | None:
    exit_handlers.install()
    return recorder.lane()


def _mark(subject: int, flags: int = 0, key: int = 0, size: int = 0) -> None:
    lane = _lane()
    if lane is not None:
        lane.mark(subject, flags, key, size)
        lane.resolve_events()


def _count(value: SupportsInt | None) -> int:
    # Reading a device tensor would wait for the device.
    if value is None or not getattr(value, "is_cpu", True):
        return 0
    return min(max(int(value), 0), _LARGEST_COUNT)


class _Block:
    """An object of the job's may hold one of these. Its pickle gets what a bare job's would."""

    def __reduce__(self) -> tuple[Any, ...]:
        return contextlib.nullcontext, ()


class Step(_Block):
    def __init__(self, samples: SupportsInt | None, tokens: SupportsInt | None) -> None:
        _guard.run(self._record, samples, tokens)

    def _record(self, samples: SupportsInt | None, tokens: SupportsInt | None) -> None:
        _mark(marks.STEP, 0, _count(tokens), _count(samples))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _guard.run(_mark, marks.STEP, marks.END)


class Span(_Block):
    def __init__(self, name: str) -> None:
        self._name = name
        self._open: list[tuple[Lane, int, int, int] | None] = []

    def __enter__(self) -> None:
        self._open.append(_guard.run(self._begin))

    def __exit__(self, *exception: object) -> None:
        begun = self._open.pop() if self._open else None
        if begun is not None:
            lane, outer, subject, key = begun
            lane.activity = outer
            _guard.run(_mark, subject, marks.END, key)

    def _begin(self) -> tuple[Lane, int, int, int] | None:
        lane = _lane()
        if lane is None:
            return None
        name, outer = str(self._name), lane.activity
        subject, key = marks.SPAN_ACTIVITIES.get(name, marks.SPAN), recorder.key_of("span", name)
        if subject == outer:
            return None
        torch = sys.modules.get("torch")
        flags = marks.WEIGHTS | (marks.GRAD if torch and torch.is_grad_enabled() else 0)
        if subject != marks.SPAN:
            lane.activity = subject
        lane.mark(subject, flags, key)
        return lane, outer, subject, key


def _cell_ended(_result: object = None) -> None:
    _guard.run(_mark, marks.BREAK)


def skip_pauses_between_cells() -> None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is not None and _cell_ended not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _cell_ended)
