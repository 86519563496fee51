"""Confirms a change on fresh runs, since the winner of many noisy trials was partly lucky."""

from __future__ import annotations

from statistics import fmean

from whyidle.analysis.confidence import Timing, speedup_of
from whyidle.changes import described
from whyidle.model.tuning import Best
from whyidle.tune import soundness
from whyidle.tune.diff import edits_for
from whyidle.tune.sandbox.scratch import FailedError
from whyidle.tune.trial import Measured
from whyidle.tune.trial_log import TrialLog

# A change must gain this much to be kept, and surely gain the second.
LEAST_SPEEDUP, SURE_SPEEDUP = 1.05, 1.02
FEWEST_PAIRS, USUAL_PAIRS, MOST_PAIRS = 2, 3, 6


def confirm(
    series: TrialLog, winner: Measured, forecast: float | None
) -> tuple[Best | None, Measured]:
    """The proven change, if any, and the trial that shows what is still wrong."""
    before: list[Measured] = []
    after: list[Measured] = []
    first, name = series.baselines[0], described(winner.changes)
    speedup, interval = 1.0, None
    while len(after) < MOST_PAIRS and series.has_time_for(2):
        order = [(before, {}), (after, winner.changes)][:: -1 if len(after) % 2 else 1]
        try:
            pair = [(side, series.measure("confirmation", changes)) for side, changes in order]
        except FailedError as error:
            series.warnings.append(f"A trial to confirm {name} is of no use: {error}.")
            if series.has_time_for(1):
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
        series.warnings.append(f"No time was left to confirm {name}. Give a larger --budget.")
    elif flaw := soundness.flaw(before, after):
        series.warnings.append(f"{name} is not kept: {flaw}.")
    elif speedup < LEAST_SPEEDUP or interval[0] < SURE_SPEEDUP:
        was_cut_short = speedup >= LEAST_SPEEDUP and len(after) < MOST_PAIRS
        hint = " A larger --budget may settle it." if was_cut_short else ""
        series.warnings.append(
            f"{name} looked faster, but fresh runs did not confirm it: {speedup:.2f}x "
            f"(95%: {interval[0]:.2f}x to {interval[1]:.2f}x).{hint}"
        )
    else:
        diff, by_hand, warnings = edits_for(after[0], first.loader_line)
        series.warnings += [*soundness.caveats(before, after), *warnings]
        return Best(
            changes=winner.changes,
            speedup=speedup,
            speedup_interval=interval,
            forecast=forecast,
            pairs=len(after),
            before_ms=fmean(each.step_ms for each in before),
            after_ms=fmean(each.step_ms for each in after),
            losses_agree=soundness.agreement(before, after),
            diff=diff,
            by_hand=by_hand,
        ), after[-1]
    return None, first
