"""Measures by stack samples what a backward pass does between its two events."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import users_frames, where_of
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.stack import Stack

# With this share of backward in waits, the host was ahead of the device up to the last of them.
MIN_WAIT_SHARE = 0.2
# The last wait ends where all but this share of the waiting samples have been taken.
LAST_WAIT_QUANTILE = 0.02

_ENGINE_MODULES = ("torch.autograd.graph", marks.DEVICE_MODULE)
_LAUNCHES_NOTHING = (marks.IN_PYTHON, marks.BLOCKED, marks.HELD_UP)


def while_the_device_is_busy(table: StepTable, samples: StackSamples) -> Mask:
    """Return the samples in a sync that has no mark, and those that lead up to one in backward.

    A pass may have few samples, so all passes are laid over each other, lined up at their ends.
    """
    in_backward = samples.phase == phases.BACKWARD
    waiting = in_backward & samples.in_a_hidden_sync
    if samples.own_us[waiting].sum() <= MIN_WAIT_SHARE * samples.own_us[in_backward].sum():
        return samples.in_a_hidden_sync
    left_us = table.timeline.host_us[samples.segment + 1] - samples.host_us
    leads_up: Mask = in_backward & (left_us >= np.quantile(left_us[waiting], LAST_WAIT_QUANTILE))
    leads_up &= samples.working
    return samples.in_a_hidden_sync | leads_up


def in_the_engine(samples: StackSamples) -> Mask:
    """Return the samples of a backward pass that is running native code, and no hook."""

    def runs_no_hook(stack: Stack) -> bool:
        return all(frame.module in _ENGINE_MODULES for frame in _inside_the_call(stack))

    in_backward: Mask = samples.phase == phases.BACKWARD
    return in_backward & samples.where(runs_no_hook)


def unseen_idle_ms(
    table: StepTable, idle: DeviceIdle, samples: StackSamples, sync_line: str | None
) -> float:
    """Return the time per step for which a hook goes on working on the host after its sync.

    The device idles meanwhile. Events miss that where the rest of backward fills the queue again.
    """
    in_backward = samples.phase == phases.BACKWARD
    waiting = in_backward & ~samples.working & samples.where(lambda s: where_of(s) == sync_line)
    stacks = (samples.stacks.get(key, ()) for key in np.unique(samples.stack[waiting]))
    hooks = [hook for stack in stacks for hook in users_frames(_inside_the_call(stack))[:1]]

    def follows_the_sync(stack: Stack) -> bool:
        return any(
            (frame.file, frame.function) == (hook.file, hook.function) and frame.line >= hook.line
            for frame in users_frames(_inside_the_call(stack))[:1]
            for hook in hooks
        )

    after = in_backward & samples.working & np.isin(samples.state, _LAUNCHES_NOTHING)
    after &= samples.where(follows_the_sync) & samples.where(classify.is_own_python)
    segment = samples.segment[after]
    counted_share = idle.estimate_us[segment] / np.maximum(idle.bound_us[segment], 1)
    counted_share[while_the_device_is_busy(table, samples)[after]] = 0
    return table.per_step_ms((samples.own_us[after] * (1 - counted_share)).sum())


def _inside_the_call(stack: Stack) -> Stack:
    """Return the frames beneath the outermost timed call."""
    for depth, frame in enumerate(stack):
        if frame.function != marks.CALL_BOUNDARY:
            continue
        inside = stack[depth + 1 :]
        if inside and (inside[0].module or "").startswith("deepspeed."):
            return _inside_the_call(inside)  # Its backward is timed around autograd's.
        return inside
    return stack
