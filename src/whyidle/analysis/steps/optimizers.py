"""Reads the notes on a job's optimizers, and finds one that runs on the CPU beside a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.arrays import latest
from whyidle.analysis.stacks.hotspots import users_frames
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.device_idle import DeviceIdle
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.process import Process
from whyidle.model.stack import Stack
from whyidle.model.timeline import Timeline


@dataclass(frozen=True)
class Optimizer:
    """An optimizer, as it was at its first update."""

    key: int
    title: str
    where: str | None  # The line that calls its step.
    is_on_the_cpu: bool  # Most of its weights are.
    is_scaled: bool  # A GradScaler calls its step.
    can_fuse: bool  # It takes fused=True.


@dataclass(frozen=True)
class CpuUpdate:
    """The weight updates that run on the CPU while the GPU waits."""

    optimizer: Optimizer
    idle_ms: float  # Per step.


def optimizers_of(process: Process) -> list[Optimizer]:
    names = Optimizer.__dataclass_fields__
    return [Optimizer(*(note[name] for name in names)) for note in process.notes("optimizer")]


def has_only_fused_updates(process: Process) -> bool:
    """Return whether every optimizer has fused=True, or is one such as DeepSpeed's FusedAdam."""
    setups = {note["key"]: note["implementation"] for note in process.notes("optimizer_setup")}
    setups |= {each.key: "fused" for each in optimizers_of(process) if "Fused" in each.title}
    return set(setups.values()) == {"fused"}


def in_updates_of(timeline: Timeline, optimizers: list[Optimizer]) -> Mask:
    """Return the segments that lie in the step of any of these optimizers."""
    is_theirs = np.isin(timeline.key, [optimizer.key for optimizer in optimizers])
    in_an_update: Mask = timeline.activity == marks.OPTIMIZER
    return in_an_update & latest(timeline.begins(marks.OPTIMIZER), is_theirs)


def find_cpu_update(
    table: StepTable, idle: DeviceIdle, samples: StackSamples, process: Process
) -> CpuUpdate | None:
    optimizers = optimizers_of(process)
    on_the_cpu = [optimizer for optimizer in optimizers if optimizer.is_on_the_cpu]
    segments = table.phase == phases.OPTIMIZER
    if not on_the_cpu and (~samples.working & samples.where(_downloads_a_gradient)).any():
        # One of the job's own making may list the GPU's weights, and update copies of them.
        on_the_cpu = [optimizer for optimizer in optimizers if not optimizer.can_fuse]
        segments &= idle.starved
    if table.device is None or not on_the_cpu:
        return None
    segments &= in_updates_of(table.timeline, on_the_cpu)
    return CpuUpdate(on_the_cpu[0], table.mean(idle.bound_us, segments) / 1000)


def _downloads_a_gradient(stack: Stack) -> bool:
    return any({"grad", "cpu"} <= frame.uses for frame in users_frames(stack)[-1:])
