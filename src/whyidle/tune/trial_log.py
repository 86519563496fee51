"""Runs the trials of one search within its budget, and keeps their record."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import monotonic

from whyidle.changes import Changes, describe_changes
from whyidle.model.tuning import Stage, Trial
from whyidle.tune.sandbox.scratch import CrashedError, TrialFailedError
from whyidle.tune.trial import Job, Length, TrialResult

FIRST_LENGTH = Length(steps=24, least_s=3, most_s=30)
# A trial's steps may take this many times as long as the first trial's,
SLOWEST_RATIO = 3
# and one that compiles the model gets this much longer.
COMPILE_TIME_S = 300
# Without --budget, a search gets this long,
DEFAULT_BUDGET_S = 170
# or as long as this many trials take, if that is more.
DEFAULT_TRIALS = 12

Progress = Callable[[str, float, float], None]  # What runs now, the time so far, and the budget.


class TrialLog:
    """Every trial of one search, the warnings for the user, and the time that is left."""

    def __init__(self, job: Job, budget_s: float | None, progress: Progress) -> None:
        self._job = job
        self._progress = progress
        self._began_s = monotonic()
        self._given_budget_s = budget_s
        self._budget_s = budget_s or math.inf
        self._length = FIRST_LENGTH
        self._durations_s: list[float] = []  # Of the trials that gave a measurement.
        self.trials: list[Trial] = []
        self.baselines: list[TrialResult] = []
        self.warnings: list[str] = []

    def begin(self) -> TrialResult:
        """Run the first baseline, which sets the length of later trials and the default budget."""
        first = self.measure("baseline", {})
        stats = first.rank.stats
        stepping_s = stats.edges_unix_s[2] - stats.edges_unix_s[0]
        # If the job ran to its end, later trials stop just short of that, and of its last save.
        most_s = SLOWEST_RATIO * max(stepping_s, 1)
        self._length = Length(steps=stats.count, least_s=0, most_s=most_s)
        default_budget_s = max(DEFAULT_BUDGET_S, DEFAULT_TRIALS * self._durations_s[0])
        self._budget_s = self._given_budget_s or default_budget_s
        return first

    def spent_s(self) -> float:
        return monotonic() - self._began_s

    def has_time_for(self, trials: int) -> bool:
        return self.spent_s() + trials * median(self._durations_s) <= self._budget_s

    def measure(self, stage: Stage, changes: Changes, forecast: float | None = None) -> TrialResult:
        """Run one trial. If it fails, record why, and raise TrialFailedError."""
        record = Trial(
            stage=stage,
            changes=changes,
            step_ms=None,
            speedup=None,
            forecast=forecast,
            rejected=None,
        )
        self.trials.append(record)
        began_s = self.spent_s()
        deadline_s = min(self._budget_s, began_s + self._time_out_s(changes))
        title = f"trial {len(self.trials)}, {stage}: {describe_changes(changes)}"

        def may_go_on() -> bool:
            self._progress(title, self.spent_s(), self._budget_s)
            return self.spent_s() < deadline_s

        first = next(iter(self.baselines), None)
        length = replace(self._length, times_only=stage == "confirmation")
        try:
            measured = self._job.measure(changes, length, first, may_go_on)
        except TrialFailedError as error:
            record["rejected"] = _describe_failure(error)
            raise
        self._durations_s.append(self.spent_s() - began_s)
        record["step_ms"] = measured.step_ms
        if stage == "baseline":
            self.baselines.append(measured)
        return measured

    def _time_out_s(self, changes: Changes) -> float:
        """Return how long a trial may take in all. Only the budget limits the first."""
        if not self._durations_s:
            return math.inf
        time_out_s = 2 * SLOWEST_RATIO * self._durations_s[0]
        if "compile" in changes:
            time_out_s += COMPILE_TIME_S
        return time_out_s


def _describe_failure(error: TrialFailedError) -> str:
    if not isinstance(error, CrashedError):
        return str(error)
    last_line = error.output.strip().rpartition("\n")[2][:200]
    return f"{error}: {last_line}"
