"""Decides which trials to run: each candidate alone, and then the winners together."""

from __future__ import annotations

import contextlib
from statistics import geometric_mean, median

from whyidle.changes import REPLAY, WORKER_OPTIONS, Changes
from whyidle.model.kinds import CPU_CONTENTION, INPUT_BOUND
from whyidle.model.summary import Finding
from whyidle.model.tuning import Stage, Tuning
from whyidle.tune import same_batches, soundness
from whyidle.tune.candidates import LEAST_SHARE, Candidate, candidates_for, unsharded
from whyidle.tune.proof import MIN_PAIRS, MIN_SPEEDUP, SURE_SPEEDUP, USUAL_PAIRS, confirm
from whyidle.tune.sandbox.scratch import TrialFailedError
from whyidle.tune.trial import TrialResult
from whyidle.tune.trial_log import TrialLog

# Two values of one setting get a run-off if their step times are within this ratio.
CLOSE_RATIO = 1.5
RUN_OFF_ROUNDS = 2
# A candidate that is forecast to gain this much gets a second trial if its first shows no gain.
NOTABLE_FORECAST = 1.25


def tune(log: TrialLog, may_alter_numerics: bool) -> Tuning:
    """Search for the best changes. Raise TrialFailedError if the first baseline fails."""
    first = log.begin()
    search = _Search(log, may_alter_numerics)
    ceiling = search.measure_ceiling(first)
    unsharded_kinds = unsharded(first)
    if unsharded_kinds and ceiling:
        log.warnings.append(
            f"The number of workers was left alone: {unsharded_kinds[0]} is an iterable data set "
            "that was not seen to split itself by get_worker_info(), so each would repeat it."
        )
    best = None
    final_trial = first
    winner = search.find_winner(first)
    if winner:
        best, final_trial = confirm(log, winner, search.forecast_of(winner))
    return Tuning(
        best=best,
        trials=log.trials,
        ceiling=ceiling,
        findings=_remaining_findings(final_trial, search.why_no_workers),
        warnings=log.warnings,
        time_s=log.spent_s(),
    )


class OutOfTimeError(Exception):
    """Another candidate would leave too little of the budget to confirm a winner."""


class _Search:
    """A greedy search, in which each round starts from the diagnosis of the last one's winner."""

    def __init__(self, log: TrialLog, may_alter_numerics: bool) -> None:
        self._log = log
        self._may_alter_numerics = may_alter_numerics
        self._sound_trials: list[TrialResult] = []  # The candidates that passed every check.
        self._forecasts: dict[object, float | None] = {}  # Of each set of changes that was tried.
        self.why_no_workers: str | None = None  # Set if more workers delivered other samples.

    def measure_ceiling(self, first: TrialResult) -> float | None:
        """Return the speedup with data loading taken out, which no change to the loader beats."""
        input_ms = first.rank.steady.phases_ms.get("input", 0.0)
        if not first.loader_line or not first.rank.step.matters(input_ms, LEAST_SHARE):
            return None
        # This trial, one candidate with its baseline, and the shortest confirmation must all fit.
        if not self._log.has_time_for(3 + 2 * MIN_PAIRS):
            return None
        forecast = 1 / max(1 - first.rank.step.share(input_ms), 0.01)
        self._run_trial("ceiling", Candidate({REPLAY: True}, forecast))
        return self._log.trials[-1]["speedup"]

    def find_winner(self, first: TrialResult) -> TrialResult | None:
        """Return the fastest sound trial, if it gains enough to be worth confirming."""
        best = first
        forecast = 1.0
        try:
            while True:
                winners = self._run_round(best, forecast, is_first_round=best is first)
                if not winners:
                    break
                base = best
                best = winners[0][1]
                combination = _combine([candidate for candidate, _ in winners])
                combined = self._try_on_top_of(base, forecast, combination)
                if combined and self._speedup(combined) >= SURE_SPEEDUP * self._speedup(best):
                    best = combined
                forecast = self.forecast_of(best) or self._speedup(best)
        except OutOfTimeError:
            self._log.warnings.append("Not every idea was tried. Give a larger --budget.")
            best = min([best, *self._sound_trials], key=lambda trial: trial.step_ms)
        if best.changes and self._speedup(best) >= MIN_SPEEDUP:
            return best
        return None

    def forecast_of(self, trial: TrialResult) -> float | None:
        return self._forecasts[_key(trial.changes)]

    def _run_round(
        self, base: TrialResult, base_forecast: float, is_first_round: bool
    ) -> list[tuple[Candidate, TrialResult]]:
        """Try each candidate on top of the base, and return those that beat it, the best first."""
        candidates = candidates_for(base, self._may_alter_numerics)
        needed_speedup = MIN_SPEEDUP
        if not is_first_round:
            needed_speedup *= self._speedup(base)
        # All are run before any is judged, so that all are judged against the same baselines.
        trials = [self._try_on_top_of(base, base_forecast, candidate) for candidate in candidates]
        winners = [
            (candidate, trial)
            for candidate, trial in zip(candidates, trials, strict=True)
            if trial and self._speedup(trial) >= needed_speedup
        ]
        winners.sort(key=lambda winner: winner[1].step_ms)
        if len(winners) > 1 and self._loses_run_off(winners[0][1], winners[1][1]):
            winners.insert(0, winners.pop(1))
        return winners

    def _try_on_top_of(
        self, base: TrialResult, base_forecast: float, addition: Candidate
    ) -> TrialResult | None:
        """Return a trial of both sets of changes, unless it was tried before or is rejected."""
        changes = base.changes | addition.changes
        if changes.get("num_workers") == 0:
            changes = {name: changes[name] for name in changes if name not in WORKER_OPTIONS}
        if _key(changes) in self._forecasts:
            return None
        confirming_pairs = MIN_PAIRS
        if any(record["stage"] == "candidate" for record in self._log.trials):
            confirming_pairs = USUAL_PAIRS
        if not self._has_time_for_a_pair(confirming_pairs):
            raise OutOfTimeError
        forecast = None
        if addition.forecast is not None:
            forecast = base_forecast * addition.forecast
        candidate = Candidate(changes, forecast)
        trial = self._run_trial("candidate", candidate)
        # One trial on a noisy machine does not refute a good forecast.
        is_promising = (forecast or 1) >= NOTABLE_FORECAST and not base.changes
        has_time = self._has_time_for_a_pair(USUAL_PAIRS)
        if trial and is_promising and has_time and self._speedup(trial) < MIN_SPEEDUP:
            trial = self._run_trial("candidate", candidate)
        if trial:
            self._sound_trials.append(trial)
        return trial

    def _run_trial(self, stage: Stage, candidate: Candidate) -> TrialResult | None:
        """Run the trial, and return it unless it fails or is unsound.

        A candidate is followed by a baseline, and is compared with the baselines on each side.
        """
        self._forecasts[_key(candidate.changes)] = candidate.forecast
        try:
            trial = self._log.measure(stage, candidate.changes, candidate.forecast)
            record = self._log.trials[-1]
            if stage == "candidate":
                self._log.measure("baseline", {})
        except TrialFailedError:
            return None
        baselines = self._log.baselines[-2:]
        baseline_ms = geometric_mean(baseline.step_ms for baseline in baselines)
        record["speedup"] = baseline_ms / trial.step_ms
        if stage != "candidate":
            return trial
        flaw = soundness.flaw(baselines, [trial])
        if flaw is None:
            return trial
        record["rejected"] = str(flaw)
        if candidate.changes.get("num_workers"):
            self.why_no_workers = _sample_fault(flaw, baselines, trial) or self.why_no_workers
        return None

    def _loses_run_off(self, leader: TrialResult, runner_up: TrialResult) -> bool:
        """Return whether the leader is the slower of the two, once both are run a few more times.

        One trial each cannot rank two close values of one setting.
        """
        shared = leader.changes.keys() & runner_up.changes.keys()
        are_rivals = any(leader.changes[name] != runner_up.changes[name] for name in shared)
        if not are_rivals or runner_up.step_ms > CLOSE_RATIO * leader.step_ms:
            return False
        leader_ms = [leader.step_ms]
        runner_up_ms = [runner_up.step_ms]
        for _ in range(RUN_OFF_ROUNDS):
            if self._has_time_for_a_pair(USUAL_PAIRS):
                for rival, times_ms in ((leader, leader_ms), (runner_up, runner_up_ms)):
                    with contextlib.suppress(TrialFailedError):
                        times_ms.append(self._log.measure("run-off", rival.changes).step_ms)
        return median(runner_up_ms) < median(leader_ms)

    def _speedup(self, trial: TrialResult) -> float:
        """Return the speedup over all baselines, so that candidates rank by their own times."""
        return median(baseline.step_ms for baseline in self._log.baselines) / trial.step_ms

    def _has_time_for_a_pair(self, confirming_pairs: int) -> bool:
        """Return whether two more trials leave time for this many pairs to confirm a winner."""
        return self._log.has_time_for(2 + 2 * confirming_pairs)


def _key(changes: Changes) -> frozenset[tuple[str, int]]:
    return frozenset(changes.items())


def _sample_fault(
    flaw: soundness.Flaw, baselines: list[TrialResult], trial: TrialResult
) -> str | None:
    """Return what is wrong with the samples of a rejected trial, if anything is."""
    if flaw.kind == "samples":
        return str(flaw)
    if flaw.kind == "training":  # It was rejected before its samples were compared.
        return same_batches.fault(baselines, [trial])
    return None


def _remaining_findings(trial: TrialResult, why_no_workers: str | None) -> list[Finding]:
    """Return its warnings, without advice to undo a proven change or to make an unsound one."""
    remaining = []
    for finding, fields in zip(trial.findings, trial.report["findings"], strict=True):
        blames_workers = finding.kind is CPU_CONTENTION and finding.claim.cause == "workers"
        if finding.severity == "info" or (blames_workers and "num_workers" in trial.changes):
            continue
        if why_no_workers and finding.kind is INPUT_BOUND:
            fix = f"Add no workers until the data set is safe for them: {why_no_workers}."
            fields = {**fields, "fix": fix}
        remaining.append(fields)
    return remaining


def _combine(candidates: list[Candidate]) -> Candidate:
    """Return all their changes as one candidate. Where several set one thing, the first wins."""
    changes: Changes = {}
    for candidate in reversed(candidates):
        changes |= candidate.changes
    saved_share = sum(1 - 1 / forecast for _, forecast in candidates if forecast)
    if 0 < saved_share < 0.95:
        return Candidate(changes, 1 / (1 - saved_share))
    return Candidate(changes, None)
