"""The value that backward starts from, read without waiting for the device."""

from __future__ import annotations

import math
import os
from collections import deque
from typing import Any

import torch

from whyidle.probe.device_clock import (
    backend,
    capture_check,
    captures,
    has_events,
    made_current,
    once_drained,
)
from whyidle.probe.guard import Guard
from whyidle.probe.objects import are_operators_watched
from whyidle.probe.recorder import recorder

# Every pass at first, then ever fewer, down to one in this many. All runs pick the same passes.
SPARSEST = 64
MOST_PENDING = 256

_tensor: Any = torch._C.TensorBase  # Below the probe's own hooks on copies and syncs.


class Losses:
    def __init__(self) -> None:
        self.guard = Guard("the loss")
        self.reset()

    def reset(self) -> None:
        self.passes = self.due = 0  # The hook counts the passes, and calls `look` when it is due.
        self._pending: deque[tuple[int, torch.Tensor, Any]] = deque()
        self.are_scaled = False

    def look(self, root: torch.Tensor) -> None:
        index = self.passes - 1
        if has_events(root.device) and capture_check(root.device)():
            return
        self.collect()
        stride = min(1 << max(index.bit_length() - 6, 0), SPARSEST)
        if index % stride == 0:
            self._read(index, root)
        self.due = 0 if self._pending else self.passes + stride - index % stride

    def collect(self) -> None:
        while self._pending and self._pending[0][2].query():
            self._note(*self._pending.popleft()[:2])

    def _read(self, index: int, root: torch.Tensor) -> None:
        if are_operators_watched() or root.numel() != 1 or not root.is_floating_point():
            return
        if root.is_cpu:
            self._note(index, root.detach())
        elif has_events(root.device) and len(self._pending) < MOST_PENDING:
            with made_current(root.device):
                value = torch.empty(root.shape, dtype=root.dtype, device="cpu").pin_memory()
                _tensor.copy_(value, root.detach(), non_blocking=True)
            module = backend(root.device)
            copied = module.Event()
            has_streams = hasattr(module, "current_stream")
            copied.record(module.current_stream(root.device) if has_streams else None)
            self._pending.append((index, value, copied))

    def _note(self, index: int, loss: torch.Tensor) -> None:
        value = _tensor.item(loss)
        recorder.note("loss", index=index, value=value if math.isfinite(value) else None)

    def note_scaling(self) -> None:
        if not self.are_scaled:
            self.are_scaled = True
            recorder.note("losses_are_scaled")


losses = Losses()
once_drained.append(lambda: None if captures else losses.guard.run(losses.collect))
_inherited: list[object] = []


def _after_fork() -> None:
    _inherited.append(losses._pending)  # A forked child may not free an event.
    losses.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
