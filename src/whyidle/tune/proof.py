"""Confirms a change on fresh runs, since the winner of many noisy trials was partly lucky.

Those runs time whole steps and no more, so that the gain is the one that the job has without
whyidle. Losses, samples and the diagnosis come from the search's own trials.
"""

from __future__ import annotations

from statistics import fmean

from whyidle.analysis.confidence import Timing, speedup_of
from whyidle.changes import Changes, describe_changes
from whyidle.model.tuning import Best
from whyidle.tune import soundness
from whyidle.tune.diff import edits_for
from whyidle.tune.sandbox.scratch import TrialFailedError
from whyidle.tune.trial import TrialResult
from whyidle.tune.trial_log import TrialLog

# To be kept, a change must gain this much,
MIN_SPEEDUP = 1.05
# and this much at the low end of its 95% interval.
SURE_SPEEDUP = 1.02
# A pair is one trial without the change and one with it.
MIN_PAIRS = 2
USUAL_PAIRS = 3
MAX_PAIRS = 6


def confirm(
    log: TrialLog, winner: TrialResult, forecast: float | None
) -> tuple[Best | None, TrialResult]:
    """Return the proven change, if any, and the trial that shows what is still wrong."""
    first = log.baselines[0]
    name = describe_changes(winner.changes)
    flaw = soundness.flaw(log.baselines, [winner])
    if flaw:
        log.warnings.append(f"{name} is not kept: {flaw}.")
        return None, first
    before: list[TrialResult] = []
    after: list[TrialResult] = []
    speedup = 1.0
    interval = None
    while len(after) < MAX_PAIRS and log.has_time_for(2):
        try:
            unchanged, changed = _run_pair(log, winner.changes, changed_first=len(after) % 2 == 1)
        except TrialFailedError as error:
            log.warnings.append(f"A trial to confirm {name} is of no use: {error}.")
            if log.has_time_for(1):  # So it was not the budget that ended it.
                return None, first
            break
        before.append(unchanged)
        after.append(changed)
        speedup, interval = speedup_of(_timings(before), _timings(after))
        is_clear = interval and (interval[0] >= MIN_SPEEDUP or speedup < SURE_SPEEDUP)
        if len(after) >= USUAL_PAIRS and is_clear:
            break
    if interval is None:
        log.warnings.append(f"No time was left to confirm {name}. Give a larger --budget.")
        return None, first
    if speedup < MIN_SPEEDUP or interval[0] < SURE_SPEEDUP:
        log.warnings.append(_unconfirmed_warning(name, speedup, interval, len(after)))
        return None, first
    diff, by_hand, diff_warnings = edits_for(winner, first.loader_line)
    log.warnings += [*soundness.caveats(log.baselines, [winner]), *diff_warnings]
    best = Best(
        changes=winner.changes,
        speedup=speedup,
        speedup_interval=interval,
        forecast=forecast,
        pairs=len(after),
        before_ms=fmean(trial.step_ms for trial in before),
        after_ms=fmean(trial.step_ms for trial in after),
        losses_agree=soundness.loss_agreement(log.baselines, [winner]),
        diff=diff,
        by_hand=by_hand,
    )
    return best, winner


def _run_pair(
    log: TrialLog, changes: Changes, changed_first: bool
) -> tuple[TrialResult, TrialResult]:
    """Return an unchanged trial and a changed one. Alternating their order cancels a drift."""
    if changed_first:
        changed = log.measure("confirmation", changes)
        unchanged = log.measure("confirmation", {})
    else:
        unchanged = log.measure("confirmation", {})
        changed = log.measure("confirmation", changes)
    return unchanged, changed


def _timings(trials: list[TrialResult]) -> list[Timing]:
    return [Timing(trial.step_ms, ()) for trial in trials]


def _unconfirmed_warning(name: str, speedup: float, interval: list[float], pairs: int) -> str:
    warning = (
        f"{name} looked faster, but fresh runs did not confirm it: {speedup:.2f}x "
        f"(95%: {interval[0]:.2f}x to {interval[1]:.2f}x)."
    )
    if speedup >= MIN_SPEEDUP and pairs < MAX_PAIRS:
        warning += " A larger --budget may settle it."
    return warning
