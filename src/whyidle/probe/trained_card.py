"""Moves the device clock off a card that only runs a frozen model, such as an encoder."""

from __future__ import annotations

import os
from _thread import get_ident

import torch

from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.recorder import recorder
from whyidle.probe.training_thread import training

# Signs that some weights are trained, the surest last. The first of each kind counts.
CALLED_WITH_GRADIENTS = 1
UPDATED = 2


class TrainedCard:
    """Keeps the clock on the card that holds the weights which are most surely trained."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sign = 0

    def observe(self, weights: list[torch.Tensor], sign: int) -> None:
        is_the_trainer = recorder.threads.get(get_ident()) is device_clock.trainer
        if sign <= self._sign or captures or not is_the_trainer:
            return
        with torch._C.DisableTorchFunction():
            trained = [w for w in weights if w.requires_grad and not (w.is_cpu or w.is_meta)]
            if not trained:
                return
            self._sign = sign
            timed = device_clock.device
            if timed is not None and all(weight.device != timed for weight in trained):
                device_clock.forget_events()
                training.observe_tensor(trained[0])


trained_card = TrainedCard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=trained_card.reset)
