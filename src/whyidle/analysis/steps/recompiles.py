"""Finds the steps that recompiled, and those that met a new input shape."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_table import StepTable
from whyidle.model.arrays import Ints
from whyidle.model.process import Process, Recompile

# The second step often compiles again, once the optimizer has state and the model has gradients.
SETTLING_STEPS = 2
# Any job has one shape for training, one for its last batch and one for validation.
USUAL_SHAPE_COUNT = 3
MIN_KNOWN_SHAPE_STEPS = 3


@dataclass(frozen=True)
class Recompiles:
    """The compiling that went on after the first few steps."""

    steps: int
    total_ms: float
    all_steps_ms: float  # Every step after the settling ones, whether or not it was timed.
    all_steps: int
    example: Recompile | None  # The last one of the function that recompiled most often.


@dataclass(frozen=True)
class Shapes:
    """The input shapes that the model met, and what meeting a new one costs."""

    count: int
    new_steps: int  # Steady steps that met a new shape.
    extra_ms: float | None  # How much longer the model takes in those, per steady step.

    @property
    def are_varied(self) -> bool:
        """Return whether there are more than those of training, its last batch and validation."""
        return self.count > USUAL_SHAPE_COUNT


def _steps_at(table: StepTable, times_us: list[int]) -> Ints:
    return np.searchsorted(table.edges_us, times_us, "right") - 1


def find_recompiles(table: StepTable, process: Process) -> Recompiles | None:
    """Return None if nothing compiled after the settling steps."""
    compile_us = table.compile_us[SETTLING_STEPS:]
    if not compile_us.any():
        return None
    steps = _steps_at(table, [recompile.at_us for recompile in process.recompiles])
    late = [
        recompile
        for recompile, step in zip(process.recompiles, steps, strict=True)
        if step >= SETTLING_STEPS
    ]
    functions = Counter(recompile.function for recompile in late)
    return Recompiles(
        steps=int(np.count_nonzero(compile_us)),
        total_ms=float(compile_us.sum() / 1000),
        all_steps_ms=float(table.phases_us[SETTLING_STEPS:].sum(dtype=float) / 1000),
        all_steps=len(compile_us),
        example=max(
            reversed(late), key=lambda recompile: functions[recompile.function], default=None
        ),
    )


def find_shapes(table: StepTable, process: Process) -> Shapes:
    is_new = np.zeros(len(table.timed) + 1, dtype=bool)  # The last place is for no step.
    is_new[_steps_at(table, process.new_shapes_us)] = True
    is_new = is_new[:-1]
    model_us = table.phases_us[:, phases.FORWARD] + table.phases_us[:, phases.BACKWARD]
    new_us = model_us[table.timed & is_new]
    known_us = model_us[table.timed & ~is_new]
    extra_ms = None
    if len(known_us) >= MIN_KNOWN_SHAPE_STEPS:
        extra_ms = table.per_step_ms(max((new_us - known_us.mean()).sum(), 0))
    return Shapes(len(process.new_shapes_us), len(new_us), extra_ms)
