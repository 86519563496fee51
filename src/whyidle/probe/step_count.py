"""Counts steps as they happen, for `--profile` and for trials.

This is a quick estimate. The analysis finds the exact steps afterwards.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol


class Listener(Protocol):
    """Is told of each new model, and of the end of each model call, backward and update."""

    def saw_model(self, module: Any) -> None: ...
    def call_ended(self, role: int, key: int, /, trains: bool) -> None: ...


listeners: list[Listener] = []  # Empty in a plain run, which therefore pays nothing for them.


class StepCount:
    """Counts the calls of the highest role so far: updates, else backwards, else model calls."""

    has_an_optimizer = False  # If so, an evaluation that comes before training holds no step.

    def __init__(self) -> None:
        self.steps = 0
        self._role = 0
        self._calls_by_key: Counter[int] = Counter()

    def ends_a_step(self, role: int, key: int, trains: bool, may_restart: bool = True) -> bool:
        """Count a call that has ended, and return whether it ends a step."""
        if self.has_an_optimizer and not trains and may_restart:
            return False
        if role > self._role and may_restart:
            self._role = role
            self.steps = 0
            self._calls_by_key = Counter()
        if role != self._role:
            return False
        self._calls_by_key[key] += 1
        # Of several optimizers or models, the one that is called most counts the steps.
        if self._calls_by_key[key] <= self.steps:
            return False
        self.steps += 1
        return True


def expect_training(optimizer: object) -> None:
    StepCount.has_an_optimizer = True
