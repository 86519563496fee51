"""Decides which trials to run: each idea alone, and then the winners together."""

from __future__ import annotations

import contextlib
from statistics import geometric_mean, median

from whyidle.changes import REPLAY, WORKER_OPTIONS
from whyidle.model.kinds import CPU_CONTENTION, INPUT_BOUND
from whyidle.model.summary import Finding
from whyidle.model.tuning import Stage, Tuning
from whyidle.tune import samples, soundness
from whyidle.tune.candidates import LEAST_SHARE, Candidate, candidates_for, unsharded
from whyidle.tune.proof import FEWEST_PAIRS, LEAST_SPEEDUP, SURE_SPEEDUP, USUAL_PAIRS, confirm
from whyidle.tune.sandbox.scratch import FailedError
from whyidle.tune.trial import Measured
from whyidle.tune.trial_log import TrialLog

CLOSE_RATIO, RUN_OFF_ROUNDS = 1.5, 2
NOTABLE_FORECAST = 1.25


def tune(series: TrialLog, may_alter_numerics: bool) -> Tuning:
    """Raises FailedError if the job as it is cannot be measured."""
    first = series.begin()
    search = _Search(series, may_alter_numerics)
    ceiling = search.ceiling(first)
    if (kinds := unsharded(first)) and ceiling:
        series.warnings.append(
            f"The number of workers was left alone: {kinds[0]} is an iterable data set that "
            "was not seen to split itself by get_worker_info(), so each would repeat it."
        )
    winner = search.climb(first)
    best, last = confirm(series, winner, search.forecast_of(winner)) if winner else (None, first)
    return Tuning(
        best=best,
        trials=series.trials,
        ceiling=ceiling,
        findings=_still_open(last, search.why_no_workers),
        warnings=series.warnings,
        time_s=series.spent_s(),
    )


class OutOfTimeError(Exception):
    pass


class _Search:
    def __init__(self, series: TrialLog, may_alter_numerics: bool) -> None:
        self._series, self._may_alter_numerics = series, may_alter_numerics
        self.why_no_workers: str | None = None  # If more of them delivered other samples.
        self._sound: list[Measured] = []  # Candidates that passed every check.
        self._forecasts: dict[object, float | None] = {}  # Of each set of changes that was tried.

    def _try(self, stage: Stage, idea: Candidate) -> Measured | None:
        """One trial, and a baseline after it. Its speed-up is over the baselines on each side."""
        self._forecasts[frozenset(idea.changes.items())] = idea.forecast
        try:
            measured = self._series.measure(stage, idea.changes, idea.forecast)
            trial = self._series.trials[-1]
            if stage == "candidate":
                self._series.measure("baseline", {})
        except FailedError:
            return None
        around = self._series.baselines[-2:]
        trial["speedup"] = geometric_mean(each.step_ms for each in around) / measured.step_ms
        if stage == "candidate":
            trial["rejected"] = soundness.flaw(around, [measured])
            if trial["rejected"] and idea.changes.get("num_workers"):
                self.why_no_workers = samples.fault(around, [measured]) or self.why_no_workers
        return None if trial["rejected"] else measured

    def ceiling(self, first: Measured) -> float | None:
        input_ms = first.rank.steady.phases_ms.get("input", 0.0)
        if not first.loader_line or not first.rank.step.matters(input_ms, LEAST_SHARE):
            return None
        if not self._series.has_time_for(3 + 2 * FEWEST_PAIRS):
            return None
        forecast = 1 / max(1 - first.rank.step.share(input_ms), 0.01)
        self._try("ceiling", Candidate({REPLAY: True}, forecast))
        return self._series.trials[-1]["speedup"]

    def _speedup(self, measured: Measured | None) -> float:
        """Against all the baselines, so that candidates are ranked by their own times alone."""
        usual_ms = median(each.step_ms for each in self._series.baselines)
        return usual_ms / measured.step_ms if measured else 0

    def climb(self, first: Measured) -> Measured | None:
        """Each round starts from the diagnosis of the last one's winner."""
        best, forecast = first, 1.0
        try:
            while True:
                ideas = candidates_for(best, self._may_alter_numerics)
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
                forecast = self.forecast_of(best) or self._speedup(best)
        except OutOfTimeError:
            self._series.warnings.append("Not every idea was tried. Give a larger --budget.")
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
            if self._series.has_time_for(2 + 2 * USUAL_PAIRS):
                for rival, its_ms in zip((first, second), times_ms, strict=True):
                    with contextlib.suppress(FailedError):
                        its_ms.append(self._series.measure("run-off", rival.changes).step_ms)
        return median(times_ms[1]) < median(times_ms[0])

    def forecast_of(self, measured: Measured) -> float | None:
        return self._forecasts[frozenset(measured.changes.items())]

    def _on_top_of(self, base: Measured, forecast: float, idea: Candidate) -> Measured | None:
        changes = base.changes | idea.changes
        if changes.get("num_workers") == 0:
            changes = {name: changes[name] for name in changes if name not in WORKER_OPTIONS}
        if frozenset(changes.items()) in self._forecasts:
            return None
        is_first = not any(trial["stage"] == "candidate" for trial in self._series.trials)
        if not self._series.has_time_for(2 + 2 * (FEWEST_PAIRS if is_first else USUAL_PAIRS)):
            raise OutOfTimeError
        idea = Candidate(changes, idea.forecast and forecast * idea.forecast)
        measured = self._try("candidate", idea)
        # One trial on a noisy machine does not refute a good forecast.
        is_a_surprise = (idea.forecast or 1) >= NOTABLE_FORECAST and not base.changes
        has_time = self._series.has_time_for(2 + 2 * USUAL_PAIRS)
        if measured and is_a_surprise and has_time and self._speedup(measured) < LEAST_SPEEDUP:
            measured = self._try("candidate", idea)
        self._sound += [measured] if measured else []
        return measured


def _still_open(trial: Measured, why_no_workers: str | None) -> list[Finding]:
    """Return its warnings, less advice to undo what was proved or to do what was found unsound."""
    still_open = []
    for finding, fields in zip(trial.findings, trial.report["findings"], strict=True):
        blames_workers = finding.kind is CPU_CONTENTION and finding.claim.cause == "workers"
        if finding.severity == "info" or (blames_workers and "num_workers" in trial.changes):
            continue
        if why_no_workers and finding.kind is INPUT_BOUND:
            fix = f"Add no workers until the data set is safe for them: {why_no_workers}."
            fields = {**fields, "fix": fix}
        still_open.append(fields)
    return still_open


def _together(ideas: list[Candidate]) -> Candidate:
    """The best idea's value stands where several set one thing."""
    changes = {name: value for idea in reversed(ideas) for name, value in idea.changes.items()}
    saved_share = sum(1 - 1 / idea.forecast for idea in ideas if idea.forecast)
    return Candidate(changes, 1 / (1 - saved_share) if 0 < saved_share < 0.95 else None)
