"""Makes a trial's changes as its loop begins, and stops it once it has taken enough steps."""

from __future__ import annotations

import gc
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from whyidle.changes import ON_THE_MODEL, SWITCHES, statements
from whyidle.probe import exit_handlers
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import follow
from whyidle.probe.stacks import frames
from whyidle.probe.step_count import StepCount, expect_training, listeners
from whyidle.probe.trial.plan import changes, plan, shadow, tell

FEWEST_STEPS = 6
# A trial that has seen a pass over the data end may take this much longer to finish another.
WHOLE_PASS_RATIO = 2

_guard = Guard("the trial")
_sleep, _monotonic = time.sleep, time.monotonic


class Pace:
    def __init__(self) -> None:
        self.has_begun = self.pass_opened = self._has_a_model = self._has_passes = False
        self._count, self._timed_from_s = StepCount(), 0.0
        self.when_begun: list[Callable[[], None]] = [_throw_the_switches]

    def saw_model(self, module: torch.nn.Module) -> None:
        weights = next(module.parameters(), None)
        if not self._has_a_model and weights is not None:
            self._has_a_model = True
            _guard.run(_change_the_model, module, weights.device.type)

    def call_ended(self, deed: int, key: int, trains: bool) -> None:
        if not self.has_begun:
            self.has_begun = True
            for action in self.when_begun:
                _guard.run(action)
        if self._count.ends_a_step(deed, key, trains) and self._is_enough(self._count.steps):
            exit_handlers.write_ending(others_have_stopped=False)
            tell("stopped")
            while True:  # Until it is killed. No handler of the job's gets to save anything.
                _sleep(60)

    def _is_enough(self, steps: int) -> bool:
        opens_a_pass, self.pass_opened = self.pass_opened and steps > 1, False
        self._has_passes |= opens_a_pass
        if steps <= 2:
            self._timed_from_s = _monotonic()
        time_s = _monotonic() - self._timed_from_s
        if time_s >= plan["most_s"]:
            return steps >= FEWEST_STEPS
        # Whole passes hold a fair share of the workers' start-up.
        is_whole = opens_a_pass or not self._has_passes
        is_whole |= time_s >= WHOLE_PASS_RATIO * plan["least_s"]
        return bool(steps >= plan["steps"] and time_s >= plan["least_s"] and is_whole)


def _lines(module: object = None) -> list[list[Any]]:
    """The user's frames, innermost first, each with its name for the module."""
    return [
        [
            f"{shadow.plain(frame.f_code.co_filename)}:{line}",
            None if module is None else _name_of(module, {**frame.f_globals, **frame.f_locals}),
        ]
        for frame, line in frames.callers()
        if frames.library_of(frame.f_code.co_filename) is None
    ]


def _name_of(module: object, names: dict[str, Any]) -> str | None:
    fields = getattr(names.get("self"), "__dict__", {})
    names = {**names, **{f"self.{name}": value for name, value in fields.items()}}
    return next((name for name, value in names.items() if value is module), None)


def _throw_the_switches() -> None:
    tell("loop", lines=_lines())
    for statement in statements(SWITCHES, changes):
        exec(statement, {"torch": torch, "gc": gc})


def _change_the_model(module: torch.nn.Module, device: str) -> None:
    tell("model", lines=_lines(module), device=device)
    for statement in statements(ON_THE_MODEL, changes, model="model", device=device):
        exec(statement, {"torch": torch, "model": module})


pace = Pace()


def install() -> None:
    listeners.append(pace)
    follow(torch.optim.Optimizer, "__init__", _guard, expect_training)
    # So that an unseeded job's loss curves can be compared. Its own seeds come later, and win.
    rank = os.environ.get("RANK", "")
    seed = int(rank) if rank.isdecimal() else 0
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
