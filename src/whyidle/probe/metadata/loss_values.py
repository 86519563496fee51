"""Notes the loss, the value that backward starts from, without waiting for the device."""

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
from whyidle.probe.metadata.strides import longest_stride
from whyidle.probe.recorder import recorder
from whyidle.probe.safe_inspect import are_operators_watched

MAX_PENDING = 256

_tensor: Any = torch._C.TensorBase  # Below the probe's own hooks on copies and syncs.


def copy_to_host(source: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Start to copy a tensor from a device. Return the copy, and the event that ends it."""
    with made_current(source.device):
        value = torch.empty(source.shape, dtype=source.dtype, device="cpu").pin_memory()
        _tensor.copy_(value, source, non_blocking=True)
    module = backend(source.device)
    copied = module.Event()
    stream = None
    if hasattr(module, "current_stream"):
        stream = module.current_stream(source.device)
    copied.record(stream)
    return value, copied


class Losses:
    """Reads the loss of selected backward passes. On a device, it does so by an async copy."""

    def __init__(self) -> None:
        self.guard = Guard("the loss")
        self.reset()

    def reset(self) -> None:
        # The backward hook counts the passes, and calls `read_if_selected` from `due_pass` on.
        self.passes = 0
        self.due_pass = 0
        self._pending: deque[tuple[int, torch.Tensor, Any]] = deque()  # pass, host copy, event
        self.are_scaled = False

    def read_if_selected(self, root: torch.Tensor) -> None:
        index = self.passes - 1
        if not root.is_cpu and has_events(root.device) and capture_check(root.device)():
            return
        self.collect()
        # All runs pick the same passes, so that their losses can be compared.
        stride = min(1 << max(index.bit_length() - 6, 0), longest_stride(index))
        if index % stride == 0:
            self._read(index, root)
        if self._pending:
            self.due_pass = 0
        else:
            self.due_pass = self.passes + stride - index % stride

    def collect(self) -> None:
        """Note the losses whose copies have completed."""
        while self._pending and self._pending[0][2].query():
            index, value, _ = self._pending.popleft()
            self._note(index, value)

    def _read(self, index: int, root: torch.Tensor) -> None:
        if are_operators_watched() or root.numel() != 1 or not root.is_floating_point():
            return
        if root.is_cpu:
            self._note(index, root.detach())
        elif has_events(root.device) and len(self._pending) < MAX_PENDING:
            self._pending.append((index, *copy_to_host(root.detach())))

    def _note(self, index: int, loss: torch.Tensor) -> None:
        value = _tensor.item(loss)
        if not math.isfinite(value):
            value = None
        recorder.note_a_reading("loss", index=index, value=value)

    def note_scaling(self) -> None:
        if not self.are_scaled:
            self.are_scaled = True
            recorder.note("losses_are_scaled")


losses = Losses()
_inherited: list[object] = []


def _collect_at_exit() -> None:
    if not captures:
        losses.guard.run(losses.collect)


def _after_fork() -> None:
    _inherited.append(losses._pending)  # A forked child may not free an event.
    losses.reset()


once_drained.append(_collect_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
