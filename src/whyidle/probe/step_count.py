"""Counts steps as they happen, for `--profile` and for trials. The analysis does it with care."""

from __future__ import annotations

from collections import Counter
from typing import Any, Protocol


class Listener(Protocol):
    def saw_model(self, module: Any) -> None: ...
    def call_ended(self, deed: int, key: int, trains: bool) -> None: ...


listeners: list[Listener] = []  # None in a plain run, which so pays nothing for them.


class StepCount:
    has_an_optimizer = False  # Then an evaluation that comes before training holds no step.

    def __init__(self) -> None:
        self.steps = self._deed = 0
        self._turns: Counter[int] = Counter()

    def ends_a_step(self, deed: int, key: int, trains: bool, may_restart: bool = True) -> bool:
        if self.has_an_optimizer and not trains and may_restart:
            return False
        if deed > self._deed and may_restart:
            self._deed, self.steps, self._turns = deed, 0, Counter()
        self._turns[key] += deed == self._deed
        # Of several optimizers or models, the one that is called most counts the steps.
        is_new = self._turns[key] > self.steps
        self.steps += is_new
        return is_new


def expect_training(optimizer: object) -> None:
    StepCount.has_an_optimizer = True
