"""Runs of the autograd engine: Tensor.backward, autograd.backward and autograd.grad."""

from __future__ import annotations

from typing import Any

import torch

from whyidle import marks
from whyidle.probe import pickling
from whyidle.probe.device import captures, device_clock
from whyidle.probe.hooks import collectives, gradients
from whyidle.probe.hooks.forward import graph_nodes, opening_flags
from whyidle.probe.hooks.timing import Args, Hook, Kwargs, timed
from whyidle.probe.losses import losses
from whyidle.probe.recorder import Lane
from whyidle.probe.training import RAN_BACKWARD, training


class Backward(Hook):
    name = "backward"
    activity = marks.BACKWARD
    within = frozenset({marks.OTHER, marks.FORWARD, marks.OPTIMIZER, marks.COMPILED})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        if captures or torch._C._current_graph_task_id() != -1:
            return None
        root = args[0][0] if args[0] else None
        plain = root if type(root) is torch.Tensor else None
        flags = opening_flags(lane, RAN_BACKWARD, plain)
        if lane.events is not None:
            device_clock.follow_stream()
        flags |= marks.ANOMALY_MODE if torch.is_anomaly_enabled() else 0
        if not kwargs.get("accumulate_grad"):
            return flags, 0, 0
        if plain is not None:
            losses.passes += 1
            if losses.passes >= losses.due:
                losses.guard.run(losses.look, plain)
        if gradients.armed:
            collectives.guard.run(gradients.watch, lane, root)
        return flags | marks.GRAD, 0, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(marks.BACKWARD, flags)
        lane.graph_nodes = graph_nodes()
        if lane.now_us >= training.due_us:
            training.finished(lane, RAN_BACKWARD, key)
        if gradients.hooks:
            gradients.unwatch()


def install() -> None:
    # Below the public functions, which torch.compile and tensor subclasses know by identity.
    autograd: Any = torch.autograd
    pickling.put(autograd, "_engine_run_backward", timed(autograd._engine_run_backward, Backward()))
