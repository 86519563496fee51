"""Weight updates, those that GradScaler skips, and gradient clipping."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from whyidle import marks
from whyidle.probe.device import captures, device_clock
from whyidle.probe.hooks.timing import Args, Hook, Kwargs, timed
from whyidle.probe.losses import losses
from whyidle.probe.recorder import Lane, recorder
from whyidle.probe.tags import Tags
from whyidle.probe.training import UPDATED_WEIGHTS, training

_keys: Tags[int] = Tags()

# For each CUDA graph that holds weight updates, the keys of their optimizers.
captured_updates: Tags[list[int]] = Tags()


class Update(Hook):
    name = "optimizer"
    activity = marks.OPTIMIZER
    within = frozenset({marks.OTHER, marks.FORWARD, marks.COMPILED})

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        if torch._C._current_graph_task_id() != -1:  # An optimizer that runs inside backward.
            return None
        optimizer = args[0]
        key = _keys.get(optimizer) or _keys.put(optimizer, recorder.new_key())
        if captures:
            graph = captures[-1]
            captured_updates.put(graph, [*(captured_updates.get(graph) or ()), key])
            return None
        if training.deed < UPDATED_WEIGHTS or lane is not device_clock.lane:
            training.saw(lane, UPDATED_WEIGHTS)
        if lane.events is not None:
            device_clock.follow_stream()
        return 0, key, 0

    def finish(self, lane: Lane, args: Args, result: Any, flags: int, key: int) -> None:
        lane.mark(self.activity, flags, key)
        if lane.now_us >= training.due_us:
            training.finished(lane, UPDATED_WEIGHTS, key)


class ScaledUpdate(Update):
    """A step that GradScaler skips is still a turn of the loop."""

    def describe(self, lane: Lane, args: Args, kwargs: Kwargs) -> tuple[int, int, int] | None:
        if args[0].is_enabled():
            losses.note_scaling()
        return super().describe(lane, args[1:] or (kwargs["optimizer"],), {})


class Clip(Hook):
    name = "gradient clipping"
    activity = marks.CLIP
    within = frozenset({marks.OTHER})


def install() -> None:
    # Not the global step hooks: those miss a step that raises, and compiled code drops them.
    base: Any = torch.optim.Optimizer
    profile, update = base.profile_hook_step, Update()

    def profile_hook_step(step: Callable[..., Any]) -> Any:
        return timed(profile(step), update)

    base.profile_hook_step = staticmethod(profile_hook_step)
    for kind in _subclasses(base):
        _time_in_place(vars(kind).get("step"), update)

    scaler: Any = torch.amp.GradScaler
    scaler.step = timed(scaler.step, ScaledUpdate())

    clip = Clip()
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        clipper = timed(getattr(torch.nn.utils, name), clip)
        for namespace in (torch.nn.utils, torch.nn.utils.clip_grad):  # Both, so that it pickles.
            setattr(namespace, name, clipper)


def _time_in_place(step: Any, update: Update) -> None:
    """For optimizers in use before whyidle.start(): schedulers already hold their step function."""
    if getattr(step, "hooked", False):
        for cell in step.__closure__ or ():
            if cell.cell_contents is step.__wrapped__:
                cell.cell_contents = timed(step.__wrapped__, update)


def _subclasses(base: type) -> set[Any]:
    return {base}.union(*map(_subclasses, base.__subclasses__()))
