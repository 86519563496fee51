"""Attaches `--profile` to the job. It and the sampled steps give way to the job's profilers."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from whyidle.probe import pickling
from whyidle.probe.hooks.wrap import is_tracing, never_compile, run_after
from whyidle.probe.import_hook import when_imported
from whyidle.probe.model.sample import guard as sample_guard
from whyidle.probe.model.schedule import schedule
from whyidle.probe.profiler import guard, profiling
from whyidle.probe.step_count import expect_training, listeners


def _yield_to(owner: Any, method: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def after_stepping_aside(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            sample_guard.run(schedule.give_way_to_a_profiler)
            guard.run(profiling.step_aside)
        return original(*args, **kwargs)

    never_compile(after_stepping_aside)
    pickling.patch(owner, method, after_stepping_aside)


def _yield_to_one_of_autograds(owner: type) -> None:
    _yield_to(owner, "__init__")
    _yield_to(owner, "__enter__")  # It may be built in one node of a backward pass, for another.


def install() -> None:
    _yield_to(torch.profiler.profile, "__init__")
    autograd = torch.autograd.profiler
    for owner in (autograd.profile, autograd.emit_nvtx, autograd.emit_itt):
        _yield_to_one_of_autograds(owner)
    when_imported("torch.autograd.profiler_legacy", lambda _: guard.run(_yield_to_the_legacy_one))
    if profiling.after_steps:
        run_after(torch.optim.Optimizer, "__init__", guard, expect_training)
        listeners.append(profiling)


def _yield_to_the_legacy_one() -> None:
    _yield_to_one_of_autograds(sys.modules["torch.autograd.profiler_legacy"].profile)
