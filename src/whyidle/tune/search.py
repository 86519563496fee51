"""Decides which trials to run: each idea alone, the winners together, and then the proof."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from statistics import fmean, geometric_mean, median
from time import monotonic

from whyidle.analysis.uncertainty import Timing, speedup_of
from whyidle.changes import REPLAY, WORKER_OPTIONS, Changes, described
from whyidle.launch.trials import FailedError
from whyidle.model.report import Finding
from whyidle.model.tuning import Best, Stage, Trial, Tuning
from whyidle.tune import soundness
from whyidle.tune.edits import edits_for
from whyidle.tune.ideas import LEAST_SHARE, Idea, ideas_for, unsharded
from whyidle.tune.measure import Job, Length, Measured

FIRST_LENGTH = Length(steps=24, least_s=3, most_s=30)
# A trial may take this many times as long as the first, or longer to compile.
SLOWEST_RATIO, COMPILING_S = 3, 300
# Without a budget: this long, or as long as so many trials if they are slow.
USUAL_BUDGET_S, USUAL_TRIALS = 170, 12

# A change must gain this much to be kept, and surely gain the second.
LEAST_SPEEDUP, SURE_SPEEDUP = 1.05, 1.02
FEWEST_PAIRS, USUAL_PAIRS, MOST_PAIRS = 2, 3, 6
CLOSE_RATIO, RUN_OFF_ROUNDS = 1.5, 2
NOTABLE_FORECAST = 1.25

Progress = Callable[[str, float, float], None]  # What runs now, the time so far, and the budget.


class OutOfTimeError(Exception):
    pass


class Search:
    def __init__(
        self, job: Job, budget_s: float | None, may_alter_numerics: bool, progress: Progress
    ) -> None:
        self._job, self._may_alter_numerics, self._progress = job, may_alter_numerics, progress
        self._began_s, self._given_s = monotonic(), budget_s
        self._budget_s = budget_s or math.inf
        self._trials: list[Trial] = []
        self._warnings: list[str] = []
        self._baselines: list[Measured] = []
        self._sound: list[Measured] = []  # Candidates that passed every check.
        self._length, self._lengths_s = FIRST_LENGTH, list[float]()
        self._forecasts: dict[object, float | None] = {}  # Of each set of changes that was tried.

    def run(self) -> Tuning:
        """Raises FailedError if the job as it is cannot be measured."""
        first = self._measure("baseline", {})
        self._settle_the_length(first)
        ceiling = self._ceiling(first)
        if (kinds := unsharded(first)) and ceiling:
            self._warnings.append(
                f"The number of workers was left alone: {kinds[0]} is an iterable data set that "
                "was not seen to split itself by get_worker_info(), so each would repeat it."
            )
        winner = self._climb(first)
        best, last = self._confirm(winner) if winner else (None, first)
        return Tuning(
            best=best,
            trials=self._trials,
            ceiling=ceiling,
            findings=_still_open(last),
            warnings=self._warnings,
            time_s=self._spent_s(),
        )

    def _spent_s(self) -> float:
        return monotonic() - self._began_s

    def _has_time_for(self, trials: int) -> bool:
        return self._spent_s() + trials * median(self._lengths_s) <= self._budget_s

    def _settle_the_length(self, first: Measured) -> None:
        account = first.seen.account
        stepping_s = account.edges_unix_s[2] - account.edges_unix_s[0]
        # A job that ran to its end is next stopped before it, and before its last save.
        self._length = Length(account.count, 0, SLOWEST_RATIO * max(stepping_s, 1))
        self._budget_s = self._given_s or max(USUAL_BUDGET_S, USUAL_TRIALS * self._lengths_s[0])

    def _measure(self, stage: Stage, changes: Changes) -> Measured:
        trial = Trial(
            stage=stage, changes=changes, step_ms=None, speedup=None, forecast=None, rejected=None
        )
        self._trials.append(trial)
        began_s, deadline_s = self._spent_s(), self._budget_s
        if self._lengths_s:
            patience_s = 2 * SLOWEST_RATIO * self._lengths_s[0] + COMPILING_S * (
                "compile" in changes
            )
            deadline_s = min(deadline_s, began_s + patience_s)
        what = f"trial {len(self._trials)}, {stage}: {described(changes)}"

        def may_go_on() -> bool:
            self._progress(what, self._spent_s(), self._budget_s)
            return self._spent_s() < deadline_s

        first = next(iter(self._baselines), None)
        try:
            measured = self._job.measure(changes, self._length, first, may_go_on)
        except FailedError as error:
            last_line = error.output.strip().rpartition("\n")[2][:200]
            trial["rejected"] = f"{error}" + (f": {last_line}" if "status" in f"{error}" else "")
            raise
        self._lengths_s.append(self._spent_s() - began_s)
        trial["step_ms"] = measured.step_ms
        if stage == "baseline":
            self._baselines.append(measured)
        return measured

    def _try(self, stage: Stage, idea: Idea) -> Measured | None:
        """One trial, and a baseline after it. Its speed-up is over the baselines on each side."""
        self._forecasts[frozenset(idea.changes.items())] = idea.forecast
        try:
            try:
                measured = self._measure(stage, idea.changes)
            finally:
                trial = self._trials[-1]
                trial["forecast"] = idea.forecast
            if stage == "candidate":
                self._measure("baseline", {})
        except FailedError:
            return None
        around = self._baselines[-2:]
        trial["speedup"] = geometric_mean(each.step_ms for each in around) / measured.step_ms
        if stage == "candidate":
            trial["rejected"] = soundness.flaw(around, [measured])
        return None if trial["rejected"] else measured

    def _ceiling(self, first: Measured) -> float | None:
        input_ms = first.seen.steady.phases_ms.get("input", 0.0)
        if not first.loader_line or not first.seen.matters(input_ms, LEAST_SHARE):
            return None
        if not self._has_time_for(3 + 2 * FEWEST_PAIRS):
            return None
        forecast = 1 / max(1 - first.seen.share(input_ms), 0.01)
        self._try("ceiling", Idea({REPLAY: True}, forecast))
        return self._trials[-1]["speedup"]

    def _speedup(self, measured: Measured | None) -> float:
        """Against all the baselines, so that candidates are ranked by their own times alone."""
        usual_ms = median(each.step_ms for each in self._baselines)
        return usual_ms / measured.step_ms if measured else 0

    def _climb(self, first: Measured) -> Measured | None:
        """Each round starts from the diagnosis of the last one's winner."""
        best, forecast = first, 1.0
        try:
            while True:
                ideas = ideas_for(best, self._may_alter_numerics)
                least = LEAST_SPEEDUP * (1 if best is first else self._speedup(best))
                tried = [(idea, self._on_top_of(best, forecast, idea)) for idea in ideas]
                winners = [
                    (idea, its) for idea, its in tried if its and self._speedup(its) >= least
                ]
                if not winners:
                    break
                winners.sort(key=lambda pair: pair[1].step_ms)
                if len(winners) > 1 and self._loses_a_run_off(winners[0][1], winners[1][1]):
                    winners[:2] = winners[1], winners[0]
                base, best = best, winners[0][1]
                together = _together([idea for idea, _ in winners])
                joint = self._on_top_of(base, forecast, together)
                if joint and self._speedup(joint) >= SURE_SPEEDUP * self._speedup(best):
                    best = joint
                forecast = self._forecast_of(best) or self._speedup(best)
        except OutOfTimeError:
            self._warnings.append("Not every idea was tried. Give a larger --budget.")
            best = min([best, *self._sound], key=lambda each: each.step_ms)
        return best if best.changes and self._speedup(best) >= LEAST_SPEEDUP else None

    def _loses_a_run_off(self, first: Measured, second: Measured) -> bool:
        """One trial each cannot rank two close values of one setting."""
        shared = first.changes.keys() & second.changes.keys()
        are_rivals = any(first.changes[name] != second.changes[name] for name in shared)
        if not are_rivals or second.step_ms > CLOSE_RATIO * first.step_ms:
            return False
        times_ms = [first.step_ms], [second.step_ms]
        for _ in range(RUN_OFF_ROUNDS):
            if self._has_time_for(2 + 2 * USUAL_PAIRS):
                for rival, its_ms in zip((first, second), times_ms, strict=True):
                    with contextlib.suppress(FailedError):
                        its_ms.append(self._measure("run-off", rival.changes).step_ms)
        return median(times_ms[1]) < median(times_ms[0])

    def _forecast_of(self, measured: Measured) -> float | None:
        return self._forecasts[frozenset(measured.changes.items())]

    def _on_top_of(self, base: Measured, forecast: float, idea: Idea) -> Measured | None:
        changes = base.changes | idea.changes
        if changes.get("num_workers") == 0:
            changes = {name: changes[name] for name in changes if name not in WORKER_OPTIONS}
        if frozenset(changes.items()) in self._forecasts:
            return None
        is_first = not any(trial["stage"] == "candidate" for trial in self._trials)
        if not self._has_time_for(2 + 2 * (FEWEST_PAIRS if is_first else USUAL_PAIRS)):
            raise OutOfTimeError
        idea = Idea(changes, idea.forecast and forecast * idea.forecast)
        measured = self._try("candidate", idea)
        # One trial on a noisy machine does not refute a good forecast.
        is_a_surprise = (idea.forecast or 1) >= NOTABLE_FORECAST and not base.changes
        has_time = self._has_time_for(2 + 2 * USUAL_PAIRS)
        if measured and is_a_surprise and has_time and self._speedup(measured) < LEAST_SPEEDUP:
            measured = self._try("candidate", idea)
        self._sound += [measured] if measured else []
        return measured

    def _confirm(self, winner: Measured) -> tuple[Best | None, Measured]:
        """On fresh runs: the winner of many noisy trials was partly lucky."""
        before: list[Measured] = []
        after: list[Measured] = []
        first, name = self._baselines[0], described(winner.changes)
        speedup, interval = 1.0, None
        while len(after) < MOST_PAIRS and self._has_time_for(2):
            order = [(before, {}), (after, winner.changes)][:: -1 if len(after) % 2 else 1]
            try:
                pair = [(side, self._measure("confirmation", changes)) for side, changes in order]
            except FailedError as error:
                self._warnings.append(f"A trial to confirm {name} is of no use: {error}.")
                if self._has_time_for(1):
                    return None, first
                break
            for side, measured in pair:
                side.append(measured)
            timings = ([Timing(each.step_ms, ()) for each in side] for side in (before, after))
            speedup, interval = speedup_of(*timings)
            is_clear = interval and (interval[0] >= LEAST_SPEEDUP or speedup < SURE_SPEEDUP)
            if len(after) >= USUAL_PAIRS and is_clear:
                break
        if interval is None:
            self._warnings.append(f"No time was left to confirm {name}. Give a larger --budget.")
        elif flaw := soundness.flaw(before, after):
            self._warnings.append(f"{name} is not kept: {flaw}.")
        elif speedup < LEAST_SPEEDUP or interval[0] < SURE_SPEEDUP:
            self._warnings.append(
                f"{name} looked faster, but fresh runs did not confirm it: {speedup:.2f}x "
                f"(95%: {interval[0]:.2f}x to {interval[1]:.2f}x)."
            )
        else:
            self._warnings += soundness.caveats(before[0], after[0])
            diff, by_hand = edits_for(after[0], first.loader_line)
            return Best(
                changes=winner.changes,
                speedup=speedup,
                speedup_interval=interval,
                forecast=self._forecast_of(winner),
                pairs=len(after),
                before_ms=fmean(each.step_ms for each in before),
                after_ms=fmean(each.step_ms for each in after),
                losses_agree=soundness.agreement(before, after),
                diff=diff,
                by_hand=by_hand,
            ), after[-1]
        return None, first


def _still_open(trial: Measured) -> list[Finding]:
    """Less the advice to undo what was just proved."""
    settled = ("CPU_CONTENTION", "workers") if "num_workers" in trial.changes else None
    warnings = (each for each in trial.report["findings"] if each["severity"] != "info")
    return [each for each in warnings if (each["kind"], each["cause"]) != settled]


def _together(ideas: list[Idea]) -> Idea:
    """The best idea's value stands where several set one thing."""
    changes = {name: value for idea in reversed(ideas) for name, value in idea.changes.items()}
    saved_share = sum(1 - 1 / idea.forecast for idea in ideas if idea.forecast)
    return Idea(changes, 1 / (1 - saved_share) if 0 < saved_share < 0.95 else None)
