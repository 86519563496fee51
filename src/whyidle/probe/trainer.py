"""Works out which thread trains, and on which device, from what the hooks see."""

from __future__ import annotations

import os
import sys

import torch

from whyidle.probe.device_clock import device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.hooks import tensor_methods
from whyidle.probe.metadata import usage
from whyidle.probe.metadata.identity import declare_backend, note_identity
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.stacks.sampler import sampler
from whyidle.probe.step_count import listeners

# What a thread has been seen to do. The thread that has done the most is the trainer.
JOINED_RANKS, CALLED_MODULE, RAN_MODEL, RAN_BACKWARD, UPDATED_WEIGHTS = range(1, 6)

_identity_guard = Guard("ranks and GPU identity")


class Training:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.deed = self._vitals_due_us = 0
        self.due_us = 0  # Until then, `finished` has nothing to do.

    def saw(self, lane: Lane, deed: int) -> None:
        if deed > self.deed:
            self.deed = deed
            sampler.is_early = deed == JOINED_RANKS
            recorder.stillness.trains = deed >= RAN_BACKWARD
            _identity_guard.run(note_identity, device_clock.device)
        elif lane is device_clock.lane or deed < self.deed or _is_alive(device_clock.lane):
            return
        if lane is not device_clock.lane:
            device_clock.attach(lane)
            sampler.trainer, self.due_us = lane, 0
            sampler.start()

    def finished(self, lane: Lane, deed: int, key: int) -> None:
        """Memory is read at the same point of every step, or its swings would hide its trend."""
        if lane.events is not None:
            lane.events.resolve()
        if lane is not device_clock.lane:
            return
        if deed == self.deed and lane.now_us >= self._vitals_due_us:
            self._vitals_due_us = usage.read_those_due(usage.TRAINER) // 1000
        self.due_us = 0 if lane.events or listeners else self._vitals_due_us
        for listener in listeners:
            listener.call_ended(deed, key, trains=deed >= RAN_BACKWARD)

    def saw_tensor(self, tensor: torch.Tensor | None) -> None:
        """Only a tensor that is already on a device proves that the job has a context there."""
        if tensor is None or tensor.is_cpu or tensor.is_meta or device_clock.lane is None:
            return
        device_clock.device, self.due_us = tensor.device, 0
        device_clock.attach(device_clock.lane)
        _identity_guard.run(note_identity, tensor.device)
        _identity_guard.run(declare_backend, tensor.device)
        tensor_methods.install()


def _is_alive(lane: Lane | None) -> bool:
    return any(recorder.lanes.get(thread) is lane for thread in sys._current_frames())


training = Training()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=training.reset)
