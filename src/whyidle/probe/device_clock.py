"""The device clock: an event at every mark of the training thread, read later without waiting."""

from __future__ import annotations

import ctypes
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.guard import Guard
from whyidle.probe.recorder import Lane, recorder

# Past this many unfinished events the device is stuck, and more would only take memory.
MOST_PENDING = 16384
EXIT_WAIT_S = 0.5


class EventClock:
    def __init__(self, device: torch.device, lane: Lane) -> None:
        self._device = device
        self._lane = lane
        self._module = backend(device)
        self._stream: Any = None
        self._capturing = capture_check(device)
        self._spare: list[Any] = []
        self._pending: deque[tuple[Any, int, int]] = deque()  # event, mark index, host_us
        self._previous: Any = None
        self._device_us = 0.0
        self._pending_us = 0

    def follow_stream(self) -> None:
        """Events go to the model's stream, so work that a side stream hides is not blamed."""
        if hasattr(self._module, "current_stream") and not self._capturing():
            self._stream = self._module.current_stream(self._device)

    def record(self, mark_index: int, host_us: int) -> None:
        if len(self._pending) < MOST_PENDING and not self._capturing():
            event = self._spare.pop() if self._spare else self._module.Event(enable_timing=True)
            event.record(self._stream)
            self._pending.append((event, mark_index, host_us))

    def resolve(self) -> None:
        if self._capturing():
            return
        pending = self._pending
        while pending:
            event, mark_index, host_us = pending[0]
            now_us = recorder.clock_ns() // 1000
            if not event.query():
                # Proof that the device lags, which anchors a clock that is never idle.
                self._pending_us = now_us - host_us
                return
            pending.popleft()
            previous, self._previous = self._previous, event
            if previous is not None:
                # Chained, since float32 milliseconds since the start would lose precision.
                self._device_us += previous.elapsed_time(event) * 1000
                self._spare.append(previous)
            self._lane.stamps += (mark_index, round(self._device_us), self._pending_us)
            self._pending_us = 0

    def is_behind(self) -> bool:
        return bool(self._pending)

    def resolve_at_exit(self) -> None:
        deadline = time.monotonic() + EXIT_WAIT_S
        self.resolve()
        while self._pending and time.monotonic() < deadline:
            time.sleep(0.005)
            self.resolve()


def capture_check(device: torch.device) -> Callable[[], bool]:
    """A capture on any thread is broken by an event call on any other."""
    on_this_stream: Callable[[], bool] = getattr(
        backend(device), "is_current_stream_capturing", bool
    )
    return lambda: bool(captures) or on_this_stream()


def made_current(device: torch.device | None) -> AbstractContextManager[object]:
    """Calls that name no card go to the current one, and would create a context on card 0."""
    return torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()


def backend(device: torch.device) -> Any:
    return getattr(torch, device.type)  # What torch.get_device_module returns, in any version.


def has_events(device: torch.device) -> bool:
    """MPS has events too, but reading them waits for the device."""
    return device.type in ("cuda", "xpu", torch._C._get_privateuse1_backend_name())


class DeviceClock:
    """Gives the training thread an EventClock once the job is seen to use a device."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.device: torch.device | None = None
        self.lane: Lane | None = None
        self._events: EventClock | None = None
        self._by_lane: dict[int, EventClock | None] = {}  # A lane's stamps share one origin.
        self._guard = Guard(marks.DEVICE_CLOCK_HOOK)

    def attach(self, lane: Lane) -> None:
        if self.lane is not None:
            self.lane.events = None
        self.lane = lane
        if self.device is not None and has_events(self.device):
            if lane.number not in self._by_lane:
                self._by_lane[lane.number] = self._guard.run(EventClock, self.device, lane)
            self._events = self._by_lane[lane.number]
            self.follow_stream()
            lane.events = self

    def stamp(self, mark_index: int, host_us: int) -> None:
        self._guard.run(EventClock.record, self._events, mark_index, host_us)

    def follow_stream(self) -> None:
        if self._events is not None:
            self._guard.run(self._events.follow_stream)

    def resolve(self) -> None:
        self._guard.run(EventClock.resolve, self._events)

    def is_behind(self) -> bool:
        """As of the last `resolve`."""
        return self._events is None or self._events.is_behind()

    def resolve_at_exit(self) -> None:
        self._guard.run(EventClock.resolve_at_exit, self._events)
        for collect in once_drained:
            collect()


captures: list[Any] = []  # The graphs that are being captured now.
once_drained: list[Callable[[], None]] = []  # Run at exit, when the device has done its work.
device_clock = DeviceClock()


def _after_fork() -> None:
    # A forked child may not touch the device, and freeing an event would, even at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(device_clock))))
    device_clock.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
