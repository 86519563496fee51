"""The result of tuning, exactly as `whyidle tune --json` prints it."""

from typing import Literal, TypedDict

from whyidle.changes import Changes
from whyidle.model.summary import Finding

Stage = Literal["baseline", "ceiling", "candidate", "run-off", "confirmation"]


class Trial(TypedDict):
    """One short run of the job, with some changes."""

    stage: Stage
    changes: Changes
    step_ms: float | None
    speedup: float | None  # Over the baselines next to it.
    forecast: float | None
    rejected: str | None  # Why, if not for its speed.


class Best(TypedDict):
    """The changes that won, and the proof of their gain."""

    changes: Changes
    speedup: float
    speedup_interval: list[float]
    forecast: float | None
    pairs: int
    before_ms: float
    after_ms: float
    losses_agree: bool | None
    diff: str
    by_hand: list[str]  # What the diff could not hold.


class Tuning(TypedDict):
    """The whole result of `whyidle tune`."""

    best: Best | None
    trials: list[Trial]
    ceiling: float | None
    findings: list[Finding]  # What the best configuration still suffers from.
    warnings: list[str]
    time_s: float
