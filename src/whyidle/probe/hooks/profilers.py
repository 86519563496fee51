"""Attaches `--profile` to the job, and has it give way to the job's own profilers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from whyidle.probe.hooks.wrap import run_after
from whyidle.probe.profiler import guard, profiling
from whyidle.probe.step_count import expect_training, listeners


def _yield_to(owner: Any, method: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def after_stepping_aside(*args: Any, **kwargs: Any) -> Any:
        guard.run(profiling.step_aside)
        return original(*args, **kwargs)

    setattr(owner, method, after_stepping_aside)


def install() -> None:
    if profiling.after_steps:
        autograd = torch.autograd.profiler
        for owner in (
            torch.profiler.profile,
            autograd.profile,
            autograd.emit_nvtx,
            autograd.emit_itt,
        ):
            _yield_to(owner, "__init__")
        run_after(torch.optim.Optimizer, "__init__", guard, expect_training)
        listeners.append(profiling)
