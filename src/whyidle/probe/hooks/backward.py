"""Runs of the autograd engine: Tensor.backward, autograd.backward and autograd.grad."""

from __future__ import annotations

from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe import pickling
from whyidle.probe.device_clock import captures, device_clock
from whyidle.probe.hooks import collectives, ddp_wait
from whyidle.probe.hooks.forward import graph_nodes, opening_flags
from whyidle.probe.hooks.wrap import Args, Hook, Kwargs, timed
from whyidle.probe.metadata.loss_values import losses
from whyidle.probe.recorder import Lane
from whyidle.probe.trainer import RAN_BACKWARD, training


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
        if ddp_wait.armed:
            collectives.guard.run(ddp_wait.watch, lane, root)
        return flags | marks.GRAD, 0, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(marks.BACKWARD, flags)
        lane.graph_nodes = graph_nodes()
        if lane.now_us >= training.due_us:
            training.finished(lane, RAN_BACKWARD, key)
        if ddp_wait.hooks:
            ddp_wait.unwatch()


def install() -> None:
    # Below the public functions, which torch.compile and tensor subclasses know by identity.
    autograd: Any = torch.autograd
    pickling.put(autograd, "_engine_run_backward", timed(autograd._engine_run_backward, Backward()))
