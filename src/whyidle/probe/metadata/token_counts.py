"""Notes the real tokens of a sample of batches, without waiting for the device."""

from __future__ import annotations

import os
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from whyidle.probe.device_clock import (
    capture_check,
    captures,
    device_clock,
    has_events,
    once_drained,
)
from whyidle.probe.guard import Guard
from whyidle.probe.metadata import padding
from whyidle.probe.metadata.loss_values import copy_to_host
from whyidle.probe.recorder import ThreadRecord, recorder
from whyidle.probe.safe_inspect import WHOLE_NUMBERS, are_operators_watched, named_tensors

# This many first batches are all counted, and about as many each time that their number doubles,
COUNTED_BATCHES = 128
# down to one in this many.
MAX_STRIDE = 64
# Token ids with no mask are checked for padding in one of so many counted batches.
BATCHES_PER_CHECK = 7
MAX_PENDING = 256

_tensor: Any = torch._C.TensorBase  # Below the probe's own hooks on syncs.

guard = Guard("real tokens")


class _Source:
    """Picks which batches to count. A hook lowers `countdown`, and calls `count` at zero."""

    source: str

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.countdown = 1
        self._gap = 1  # The batches that the next counted one stands for.
        self._batches = 0
        self._jitter = random.Random(0)  # Batches that are grouped by length come in cycles.
        self._finder = padding.TokenFinder()

    def _advance(self) -> int:
        """Pick the next batch to count, and return how many this one stands for."""
        weight = self._gap
        self._batches += weight
        stride = min(self._batches // COUNTED_BATCHES + 1, MAX_STRIDE)
        self._gap = self.countdown = self._jitter.randint(1, 2 * stride - 1)
        return weight

    def _tokens_in(self, batch: Any, named: padding.Named) -> padding.Tokens | None:
        packed = _first_packed(batch)
        if packed is not None and type(packed.data) is torch.Tensor:
            return padding.Tokens(packed.data.shape[0], packed.data.shape[0])
        return self._finder.tokens_in(named)

    def _note(self, tokens: padding.Tokens, **fields: int) -> None:
        def note(real: int) -> None:
            recorder.note("tokens", source=self.source, real=real, padded=tokens.padded, **fields)

        readings.read(tokens.real, note)


class LoadedTokens(_Source):
    """Counts tokens as a loader yields them, while they are still on the host."""

    source = "loader"

    def reset(self) -> None:
        super().reset()
        self.thread: ThreadRecord | None = None  # The last that got a batch with tokens.

    def see(self, thread: ThreadRecord, key: int, batch: Any) -> None:
        self.countdown -= 1
        if self.countdown <= 0:
            guard.run(self._count, thread, key, batch)

    def _count(self, thread: ThreadRecord, key: int, batch: Any) -> None:
        weight = self._advance()
        named = _readable(batch)
        if not named or not all(tensor.is_cpu for _, tensor in named):
            return
        tokens = self._tokens_in(batch, named)
        if tokens:
            self.thread = thread
            self._note(tokens, key=key, at_us=thread.last_mark_us, weight=weight)


class GivenTokens(_Source):
    """Counts tokens as a model gets them, for a job whose loader shows none."""

    source = "model"

    def reset(self) -> None:
        super().reset()
        self._counted_key = 0
        self._unmasked_batches = 0

    def count(self, thread: ThreadRecord, key: int, arguments: Any) -> None:
        weight = self._advance()
        if thread is loaded.thread or thread is not device_clock.trainer:
            return
        if device_clock.device is not None and capture_check(device_clock.device)():
            return
        readings.collect()
        named = _readable(arguments)
        if not named:
            return
        at_us = recorder.clock_ns() // 1000
        tokens = self._tokens_in(arguments, named)
        if tokens:
            self._counted_key = key
        elif key == self._counted_key:  # As when it decodes with a cache.
            tokens = padding.Tokens(0, 0)
        else:
            self._check_for_padding(key, named[0][1])
            return
        self._note(tokens, key=key, at_us=at_us, weight=weight)

    def _check_for_padding(self, key: int, ids: torch.Tensor) -> None:
        if ids.ndim != 2 or ids.dtype not in WHOLE_NUMBERS:
            return
        self._unmasked_batches += 1
        if self._unmasked_batches % BATCHES_PER_CHECK != 1:
            return
        # Which dimension is time is settled later, so both are checked.
        for time_dim, rows in enumerate((ids.t(), ids)):
            if rows.shape[1] >= padding.RUN_LENGTH:
                self._note_padded_rows(key, time_dim, rows)

    def _note_padded_rows(self, key: int, time_dim: int, ids: torch.Tensor) -> None:
        count, rows = padding.padded_rows(ids)

        def note(padded: int) -> None:
            recorder.note("padded_rows", key=key, time_dim=time_dim, padded=padded, rows=rows)

        readings.read(count, note)


def _readable(batch: Any) -> padding.Named:
    """Return the batch's dense tensors, or none if the job would see them being read."""
    if are_operators_watched() or torch._C._functorch.peek_interpreter_stack() is not None:
        return []
    return [
        (name, tensor)
        for name, tensor in named_tensors(batch)
        if tensor.layout is torch.strided and (tensor.is_cpu or has_events(tensor.device))
    ]


def _first_packed(value: Any, depth: int = 2) -> PackedSequence | None:
    if type(value) is PackedSequence:
        return value
    if depth and type(value) in (tuple, list):
        for item in value[:2]:
            packed = _first_packed(item, depth - 1)
            if packed is not None:
                return packed
    return None


class _Readings:
    """Reads counts: at once on the host, and from a device when an async copy has completed."""

    def __init__(self) -> None:
        self.pending: deque[tuple[torch.Tensor, Any, Callable[[int], None]]] = deque()

    def read(self, count: torch.Tensor | int, use: Callable[[int], None]) -> None:
        if isinstance(count, int):
            use(count)
        elif count.is_cpu:
            use(_tensor.item(count))
        elif len(self.pending) < MAX_PENDING:
            self.pending.append((*copy_to_host(count), use))

    def collect(self) -> None:
        while self.pending and self.pending[0][1].query():
            count, _, use = self.pending.popleft()
            use(_tensor.item(count))


readings = _Readings()
loaded = LoadedTokens()
given = GivenTokens()
_inherited: list[object] = []


def _collect_at_exit() -> None:
    if not captures:
        guard.run(readings.collect)


def _after_fork() -> None:
    _inherited.append(readings.pending)  # A forked child may not free an event.
    readings.pending = deque()
    loaded.reset()
    given.reset()


once_drained.append(_collect_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
