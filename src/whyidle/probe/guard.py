"""The probe's edge: whatever fails behind it is switched off, and training goes on."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from whyidle.probe.recorder import recorder
from whyidle.probe.writer import warn

T = TypeVar("T")

_announced: set[str] = set()


def _set_eval_frame_without_dynamo(callback: object) -> object:
    return None


set_eval_frame: Callable[[Any], Any] = _set_eval_frame_without_dynamo


class Guard:
    def __init__(self, name: str) -> None:
        self.name = name
        self.failed = False

    def run(self, action: Callable[..., T], *args: Any) -> T | None:
        if self.failed:
            return None
        # After a graph break we run under torch.compile, which must not compile the probe.
        compiler = set_eval_frame(None)
        try:
            return action(*args)
        except Exception as error:  # noqa: BLE001
            self.fail(error)
            return None
        finally:
            if compiler is not None:
                set_eval_frame(compiler)

    def fail(self, error: Exception) -> None:
        if raised_by_signal_handler(error.__traceback__):
            raise error
        self.failed = True
        if self.name in _announced:  # Several hooks may measure one thing.
            return
        _announced.add(self.name)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        recorder.note("hook_failed", hook=self.name, reason=reason)
        warn(f"stopped measuring {self.name} ({reason})")


def raised_by_signal_handler(trace: TracebackType | None) -> bool:
    """The job's signal handlers can run, and raise, in the middle of ours.

    A handler is known by its argument: the frame that it interrupted.
    """
    while trace is not None and trace.tb_next is not None:
        interrupted, trace = trace.tb_frame, trace.tb_next
        for value in trace.tb_frame.f_locals.values():
            if any(item is interrupted for item in (value if type(value) is tuple else (value,))):
                return True
    return False
