"""Works out which thread trains, and on which device, from what the hooks see."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from whyidle.probe import vitals
from whyidle.probe.device import device_clock
from whyidle.probe.guard import Guard
from whyidle.probe.hooks import methods
from whyidle.probe.identity import declare_backend, note_identity
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.sampler import sampler
from whyidle.probe.step_count import listeners
from whyidle.probe.tensors import first_tensor

# What a thread has been seen to do. The thread that has done the most is the trainer.
JOINED_RANKS, CALLED_MODULE, RAN_MODEL, RAN_BACKWARD, UPDATED_WEIGHTS = range(1, 6)

_identity_guard = Guard("ranks and GPU identity")


class Training:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._deed = 0

    def saw(self, lane: Lane, deed: int) -> None:
        if deed > self._deed:
            self._deed = deed
            sampler.is_early = deed == JOINED_RANKS
            recorder.stillness.trains = deed >= RAN_BACKWARD
            _identity_guard.run(note_identity, device_clock.device)
        elif lane is device_clock.lane or deed < self._deed or _is_alive(device_clock.lane):
            return
        if lane is not device_clock.lane:
            device_clock.attach(lane)
            sampler.trainer = lane
            sampler.start()

    def finished(self, lane: Lane, deed: int, key: int) -> None:
        """Memory is read at the same point of every step, or its swings would hide its trend."""
        lane.resolve_events()
        if deed == self._deed and lane is device_clock.lane:
            vitals.read_those_due(vitals.TRAINER)
        for listener in listeners if lane is device_clock.lane else ():
            listener.call_ended(deed, key, trains=deed >= RAN_BACKWARD)

    def look_for_device(self, values: Any) -> None:
        """Only a tensor that is already on a device proves that the job has a context there."""
        if device_clock.device is None:
            self.saw_tensor(first_tensor(values))

    def saw_tensor(self, tensor: torch.Tensor | None) -> None:
        if tensor is None or tensor.is_cpu or tensor.is_meta or device_clock.lane is None:
            return
        device_clock.device = tensor.device
        device_clock.attach(device_clock.lane)
        _identity_guard.run(note_identity, tensor.device)
        _identity_guard.run(declare_backend, tensor.device)
        methods.install()


def _is_alive(lane: Lane | None) -> bool:
    return any(recorder.lanes.get(thread) is lane for thread in sys._current_frames())


training = Training()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=training.reset)
