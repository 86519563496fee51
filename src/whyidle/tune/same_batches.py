"""Checks that a changed loader delivers the same samples. The trial records them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean, stdev

import numpy as np

from whyidle.model.arrays import Floats
from whyidle.tune.sandbox.scratch import Records
from whyidle.tune.trial import TrialResult

# Sums of floats differ by this share with the number of threads, and a worker has only one.
# Whole numbers must be equal.
ROUNDING_SHARE = 1e-4
# Some samples are random even under our seeds. Those count as different if they lie farther from
# the baselines' than the two baselines' lie from each other, both by this share
FARTHER_SHARE = 0.1
# and by this many standard errors.
STANDARD_ERRORS = 3
MIN_BATCHES = 3
# Two workers that repeat each other leave half of the samples distinct. A trial repeats samples if
# less than this share is distinct,
REPEATING_DISTINCT_SHARE = 0.7
# where at least this share is distinct in the baseline.
BASELINE_DISTINCT_SHARE = 0.9

# One tensor of each batch, such as the labels. The key is "pass.batch", as in "0.12".
Field = dict[str, Floats]


def fault(before: list[TrialResult], after: list[TrialResult]) -> str | None:
    """Return why the changed trials cannot be said to get the baselines' samples, if so."""
    for trial in after:
        shared_file = _shared_file(trial)
        if shared_file:
            return f"its workers share one offset in {shared_file}, which each must open for itself"
        if _repeats_a_generator(trial) and not _repeats_a_generator(before[0]):
            return "its workers repeat one random generator's numbers; seed it in worker_init_fn"
        if _is_a_stream(trial):
            reason = _stream_fault(before[0], trial)
        else:
            reason = _map_style_fault(before, trial)
        if reason:
            return reason
    return None


def caveats(before: list[TrialResult], after: list[TrialResult]) -> Iterator[str]:
    """Yield a warning for what `fault` could not check."""
    if _is_a_stream(after[0]):
        if "num_workers" in after[0].changes:
            yield (
                "A stream's samples come in another order with another number of workers. They "
                "were checked for repeats and shared files, and counted if a whole pass was seen."
            )
    elif not all(map(_are_equal, _fields(before[0]), _fields(after[0]))):
        yield (
            "Some of the samples' randomness cannot be seeded, so they were not compared exactly. "
            "They lie as close to the baseline's as two baselines' do, and no file is shared."
        )


def _shared_file(trial: TrialResult) -> str | None:
    """Return the name of a file whose offset the trial's new workers share, if there is one."""
    if int(trial.changes.get("num_workers", 0)) < 2:  # A lone worker has the file to itself.
        return None
    return next((event["name"] for event in _worker_events(trial, "shared_file")), None)


def _repeats_a_generator(trial: TrialResult) -> bool:
    """Return whether two workers of one rank began to draw from the same state."""
    workers_by_state: dict[tuple[int, int], set[int]] = {}
    for event in _worker_events(trial, "generator"):
        workers_by_state.setdefault((event["parent"], event["state"]), set()).add(event["worker"])
    return any(len(workers) > 1 for workers in workers_by_state.values())


def _worker_events(trial: TrialResult, name: str) -> Records:
    """Return the events of the tuned loader's workers, which know only their data set's class."""
    kinds = {event["kind"] for event in _loader_events(trial, "data_set")}
    return [event for event in trial.events_named(name) if event["kind"] in kinds]


def _loader_events(trial: TrialResult, name: str) -> Records:
    lines = {batch["line"] for batch in trial.batches}
    return [event for event in trial.events_named(name) if event["line"] in lines]


def _is_a_stream(trial: TrialResult) -> bool:
    """Return whether the tuned loader reads an IterableDataset."""
    return any(batch["is_a_stream"] for batch in trial.batches)


def _fields(trial: TrialResult) -> list[Field]:
    count = max((len(batch["leaves"]) for batch in trial.batches), default=0)
    fields: list[Field] = [{} for _ in range(count)]
    for batch in trial.batches:
        for field, leaf in zip(fields, batch["leaves"], strict=False):
            field.setdefault(batch["place"], np.array(leaf))
    return fields


def _map_style_fault(before: list[TrialResult], trial: TrialResult) -> str | None:
    first_fields = _fields(before[0])
    last_fields = _fields(before[-1])
    changed_fields = _fields(trial)
    if not (first_fields and changed_fields and first_fields[0].keys() & changed_fields[0].keys()):
        return "its samples could not be compared with the baseline's"
    has_other_fields = len(first_fields) == len(last_fields) != len(changed_fields)
    if has_other_fields or any(map(_differs, first_fields, last_fields, changed_fields)):
        return "its samples differ from the baseline's"
    return None


def _differs(first: Field, last: Field, changed: Field) -> bool:
    """Return whether the changed trial's field differs from that of the two baselines."""
    if _are_equal(first, last):
        return not _are_equal(first, changed)
    return _lies_farther(first, last, changed)


def _are_equal(one: Field, other: Field) -> bool:
    return all(_is_close(one[place], other[place]) for place in one.keys() & other.keys())


def _is_close(one: Floats, other: Floats) -> bool:
    if one.shape != other.shape or np.array_equal(one, one.round()):
        return np.array_equal(one, other)
    return bool(np.all(np.abs(one - other) <= ROUNDING_SHARE * np.abs(one).max()))


def _lies_farther(first: Field, last: Field, changed: Field) -> bool:
    """Return whether the changed field is farther from the baselines' than they are apart."""
    baseline_distances = []
    excesses = []
    for place in first.keys() & last.keys() & changed.keys():
        if first[place].size and first[place].shape == last[place].shape == changed[place].shape:
            baseline_distance = _distance(first[place], last[place])
            to_first = _distance(changed[place], first[place])
            to_last = _distance(changed[place], last[place])
            baseline_distances.append(baseline_distance)
            excesses.append((to_first + to_last) / 2 - baseline_distance)
    if len(excesses) < MIN_BATCHES:
        return False
    error = stdev(excesses) / math.sqrt(len(excesses))
    return fmean(excesses) > max(FARTHER_SHARE * fmean(baseline_distances), STANDARD_ERRORS * error)


def _distance(one: Floats, other: Floats) -> float:
    return float(np.abs(one - other).mean())


def _stream_fault(baseline: TrialResult, trial: TrialResult) -> str | None:
    if any(map(_repeats_in_first_pass, _fields(baseline), _fields(trial))):
        return "its workers repeat one another's batches"
    baseline_pass = _whole_pass(baseline)
    changed_pass = _whole_pass(trial)
    if not baseline_pass or not changed_pass:
        return None
    # Each worker may drop its last, short batch.
    batch_rows = baseline_pass["rows"] / max(baseline_pass["batches"], 1)
    slack_rows = batch_rows * int(trial.changes.get("num_workers", 0))
    if abs(changed_pass["rows"] - baseline_pass["rows"]) > slack_rows:
        return f"a pass has {changed_pass['rows']:,} samples, not {baseline_pass['rows']:,}"
    return None


def _repeats_in_first_pass(baseline: Field, changed: Field) -> bool:
    places = [place for place in baseline if place in changed and place.startswith("0.")]
    baseline_batches = [baseline[place] for place in places]
    changed_batches = [changed[place] for place in places]
    # Whole batches are compared too, since labels repeat anyway but their order does not.
    if _repeats(baseline_batches, changed_batches):
        return True
    return _repeats(_rows(baseline_batches), _rows(changed_batches))


def _rows(batches: list[Floats]) -> list[Floats]:
    return [row for batch in batches for row in batch]


def _repeats(baseline: list[Floats], changed: list[Floats]) -> bool:
    """Return whether values that are nearly all distinct in the baseline now repeat."""
    if _distinct_share(baseline) < BASELINE_DISTINCT_SHARE:
        return False
    return _distinct_share(changed) < REPEATING_DISTINCT_SHARE


def _distinct_share(arrays: list[Floats]) -> float:
    return len({array.tobytes() for array in arrays}) / max(len(arrays), 1)


def _whole_pass(trial: TrialResult) -> dict[str, int] | None:
    return next(iter(_loader_events(trial, "whole_pass")), None)
