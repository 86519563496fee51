"""Runs of the autograd engine: Tensor.backward, autograd.backward and autograd.grad."""

from __future__ import annotations

from typing import Any

import torch

from whyidle import marks
from whyidle.probe import losses
from whyidle.probe.device import captures
from whyidle.probe.hooks import collectives, gradients
from whyidle.probe.hooks.forward import ModelWork
from whyidle.probe.hooks.timing import Args, Kwargs, timed
from whyidle.probe.recorder import Lane
from whyidle.probe.training import RAN_BACKWARD


class Backward(ModelWork):
    name = "backward"
    activity = marks.BACKWARD
    deed = RAN_BACKWARD
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        if captures or torch._C._current_graph_task_id() != -1:
            return None
        root = next(iter(args[0]), None)
        flags = self.opening_flags(lane, RAN_BACKWARD, root if type(root) is torch.Tensor else None)
        flags |= marks.ANOMALY_MODE if torch.is_anomaly_enabled() else 0
        if not kwargs.get("accumulate_grad"):
            return flags, 0, 0
        if type(root) is torch.Tensor:
            losses.guard.run(losses.losses.look, root)
        if gradients.armed:
            collectives.guard.run(gradients.watch, lane, root)
        return flags | marks.GRAD, 0, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        super().finish(lane, args, result, flags, key)
        gradients.unwatch()


def install() -> None:
    # Below the public functions, which torch.compile and tensor subclasses know by identity.
    autograd: Any = torch.autograd
    autograd._engine_run_backward = timed(autograd._engine_run_backward, Backward())
