"""How much of a job `--steps` and `--duration` ask for."""

from __future__ import annotations

from dataclasses import dataclass

# Policy: the first step is awaited for this many times the duration, within these bounds.
FIRST_STEP_DURATIONS = 10
MIN_FIRST_STEP_S = 30
MAX_FIRST_STEP_S = 600


@dataclass(frozen=True)
class Limit:
    """How much of a job to run. Whichever is reached first ends it."""

    steps: int | None
    duration_s: float | None

    @property
    def first_step_timeout_s(self) -> float:
        assert self.duration_s
        wanted_s = max(FIRST_STEP_DURATIONS * self.duration_s, MIN_FIRST_STEP_S)
        return max(min(wanted_s, MAX_FIRST_STEP_S), self.duration_s)
