"""The trials of one search: runs them within the budget, and keeps their record."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import median
from time import monotonic

from whyidle.changes import Changes, described
from whyidle.model.tuning import Stage, Trial
from whyidle.tune.sandbox.scratch import CrashedError, FailedError
from whyidle.tune.trial import Job, Length, Measured

FIRST_LENGTH = Length(steps=24, least_s=3, most_s=30)
# A trial may take this many times as long as the first, or longer to compile.
SLOWEST_RATIO, COMPILING_S = 3, 300
# Without a budget: this long, or as long as so many trials if they are slow.
USUAL_BUDGET_S, USUAL_TRIALS = 170, 12

Progress = Callable[[str, float, float], None]  # What runs now, the time so far, and the budget.


class TrialLog:
    def __init__(self, job: Job, budget_s: float | None, progress: Progress) -> None:
        self._job, self._progress = job, progress
        self._began_s, self._given_s = monotonic(), budget_s
        self._budget_s = budget_s or math.inf
        self._length, self._lengths_s = FIRST_LENGTH, list[float]()
        self.trials: list[Trial] = []
        self.baselines: list[Measured] = []
        self.warnings: list[str] = []

    def begin(self) -> Measured:
        """The job as it is sets the length of later trials, and the budget if none was given."""
        first = self.measure("baseline", {})
        stats = first.rank.stats
        stepping_s = stats.edges_unix_s[2] - stats.edges_unix_s[0]
        # A job that ran to its end is next stopped before it, and before its last save.
        self._length = Length(stats.count, 0, SLOWEST_RATIO * max(stepping_s, 1))
        self._budget_s = self._given_s or max(USUAL_BUDGET_S, USUAL_TRIALS * self._lengths_s[0])
        return first

    def spent_s(self) -> float:
        return monotonic() - self._began_s

    def has_time_for(self, trials: int) -> bool:
        return self.spent_s() + trials * median(self._lengths_s) <= self._budget_s

    def measure(self, stage: Stage, changes: Changes, forecast: float | None = None) -> Measured:
        trial = Trial(
            stage=stage,
            changes=changes,
            step_ms=None,
            speedup=None,
            forecast=forecast,
            rejected=None,
        )
        self.trials.append(trial)
        began_s, deadline_s = self.spent_s(), self._budget_s
        if self._lengths_s:
            patience_s = 2 * SLOWEST_RATIO * self._lengths_s[0] + COMPILING_S * (
                "compile" in changes
            )
            deadline_s = min(deadline_s, began_s + patience_s)
        what = f"trial {len(self.trials)}, {stage}: {described(changes)}"

        def may_go_on() -> bool:
            self._progress(what, self.spent_s(), self._budget_s)
            return self.spent_s() < deadline_s

        first = next(iter(self.baselines), None)
        try:
            measured = self._job.measure(changes, self._length, first, may_go_on)
        except FailedError as error:
            last_line = error.output.strip().rpartition("\n")[2][:200]
            trial["rejected"] = f"{error}" + f": {last_line}" * isinstance(error, CrashedError)
            raise
        self._lengths_s.append(self.spent_s() - began_s)
        trial["step_ms"] = measured.step_ms
        if stage == "baseline":
            self.baselines.append(measured)
        return measured
