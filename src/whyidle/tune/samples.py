"""Whether a changed loader delivers the same samples. `probe/trial/samples.py` records them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean, stdev

import numpy as np

from whyidle.model.run import Floats
from whyidle.tune.sandbox.scratch import Facts
from whyidle.tune.trial import Measured

# Sums differ this much with the number of threads, and a worker has one. Whole numbers do not.
ROUNDING = 1e-4
# Samples that are random even under our seeds differ if they lie further from the baselines'
# than those lie from each other: by this share, and by so many standard errors.
FARTHER_SHARE, STANDARD_ERRORS = 0.1, 3
FEWEST_BATCHES = 3
# Two workers that repeat each other leave half of the samples distinct.
DISTINCT_SHARE, TELLING_SHARE = 0.7, 0.9

Field = dict[str, Floats]  # One tensor of each batch, by the batch's place in the trial.


def fault(before: list[Measured], after: list[Measured]) -> str | None:
    """Return why the changed trials cannot be said to get the baselines' samples, if so."""
    for trial in after:
        if name := _newly_shared_file(trial):
            return f"its workers share one offset in {name}, which each must open for itself"
        if _repeats_a_generator(trial) and not _repeats_a_generator(before[0]):
            return "its workers repeat one random generator's numbers; seed it in worker_init_fn"
        if _is_a_stream(trial):
            found = _fault_of_a_stream(before[0], trial)
        else:
            found = _fault_of_indexed_data(before, trial)
        if found:
            return found
    return None


def caveats(before: list[Measured], after: list[Measured]) -> Iterator[str]:
    """Yield what the check had to leave open."""
    if _is_a_stream(after[0]):
        if "num_workers" in after[0].changes:
            yield (
                "A stream's samples come in another order with another number of workers. They "
                "were checked for repeats and shared files, and counted if a whole pass was seen."
            )
    elif not all(
        _are_equal(*pair) for pair in zip(_fields(before[0]), _fields(after[0]), strict=False)
    ):
        yield (
            "Some of the samples' randomness cannot be seeded, so they were not compared exactly. "
            "They lie as close to the baseline's as two baselines' do, and no file is shared."
        )


def _newly_shared_file(trial: Measured) -> str | None:
    """A lone worker has the file to itself."""
    if int(trial.changes.get("num_workers", 0)) < 2:
        return None
    return next((fact["name"] for fact in _told_by_workers(trial, "shared_file")), None)


def _repeats_a_generator(trial: Measured) -> bool:
    """Return whether two workers of one rank began to draw from the same state."""
    workers: dict[tuple[int, int], set[int]] = {}
    for fact in _told_by_workers(trial, "generator"):
        workers.setdefault((fact["parent"], fact["state"]), set()).add(fact["worker"])
    return any(len(alike) > 1 for alike in workers.values())


def _told_by_workers(trial: Measured, name: str) -> Facts:
    """A worker knows its data set, but not its loader's line."""
    kinds = {fact["kind"] for fact in _told_of_the_loader(trial, "data_set")}
    return [fact for fact in trial.told(name) if fact["kind"] in kinds]


def _told_of_the_loader(trial: Measured, name: str) -> Facts:
    lines = {batch["line"] for batch in trial.batches}
    return [fact for fact in trial.told(name) if fact["line"] in lines]


def _is_a_stream(trial: Measured) -> bool:
    return any(batch["is_a_stream"] for batch in trial.batches)


def _fields(trial: Measured) -> list[Field]:
    count = max((len(batch["leaves"]) for batch in trial.batches), default=0)
    fields: list[Field] = [{} for _ in range(count)]
    for batch in trial.batches:
        for field, leaf in zip(fields, batch["leaves"], strict=False):
            field.setdefault(batch["place"], np.array(leaf))
    return fields


def _fault_of_indexed_data(before: list[Measured], trial: Measured) -> str | None:
    first, second, changed = _fields(before[0]), _fields(before[-1]), _fields(trial)
    if not (first and changed and first[0].keys() & changed[0].keys()):
        return "its samples could not be compared with the baseline's"
    if len(first) == len(second) != len(changed):
        return "its samples differ from the baseline's"
    for one, other, theirs in zip(first, second, changed, strict=False):
        if _are_equal(one, other):
            differs = not _are_equal(one, theirs)
        else:
            differs = _lies_farther(one, other, theirs)
        if differs:
            return "its samples differ from the baseline's"
    return None


def _are_equal(one: Field, other: Field) -> bool:
    return all(_is_close(one[place], other[place]) for place in one.keys() & other.keys())


def _is_close(one: Floats, other: Floats) -> bool:
    if one.shape != other.shape or np.array_equal(one, one.round()):
        return np.array_equal(one, other)
    return bool(np.all(np.abs(one - other) <= ROUNDING * np.abs(one).max()))


def _lies_farther(one: Field, other: Field, changed: Field) -> bool:
    usual, excess = [], []
    for place in one.keys() & other.keys() & changed.keys():
        a, b, theirs = one[place], other[place], changed[place]
        if a.size and a.shape == b.shape == theirs.shape:
            usual.append(float(np.abs(a - b).mean()))
            excess.append(
                float(np.abs(theirs - a).mean() + np.abs(theirs - b).mean()) / 2 - usual[-1]
            )
    if len(excess) < FEWEST_BATCHES:
        return False
    error = stdev(excess) / math.sqrt(len(excess))
    return fmean(excess) > max(FARTHER_SHARE * fmean(usual), STANDARD_ERRORS * error)


def _fault_of_a_stream(baseline: Measured, trial: Measured) -> str | None:
    for one, theirs in zip(_fields(baseline), _fields(trial), strict=False):
        places = [place for place in one if place in theirs and place.startswith("0.")]
        usual, found = [one[place] for place in places], [theirs[place] for place in places]
        # Whole batches too, since labels repeat anyway but their order does not.
        if _repeats(usual, found) or _repeats(_rows(usual), _rows(found)):
            return "its workers repeat one another's batches"
    usual_pass, found_pass = _whole_pass(baseline), _whole_pass(trial)
    if usual_pass:
        # Each worker may drop its last, short batch.
        batch_rows = usual_pass["rows"] / max(usual_pass["batches"], 1)
        slack = batch_rows * int(trial.changes.get("num_workers", 0))
        if found_pass and not -slack <= found_pass["rows"] - usual_pass["rows"] <= slack:
            return f"a pass has {found_pass['rows']:,} samples, not {usual_pass['rows']:,}"
    return None


def _rows(batches: list[Floats]) -> list[Floats]:
    return [row for batch in batches for row in batch]


def _repeats(usual: list[Floats], found: list[Floats]) -> bool:
    """Only what is nearly always distinct in the baseline can tell."""

    def distinct_share(arrays: list[Floats]) -> float:
        return len({array.tobytes() for array in arrays}) / max(len(arrays), 1)

    return distinct_share(usual) >= TELLING_SHARE and distinct_share(found) < DISTINCT_SHARE


def _whole_pass(trial: Measured) -> dict[str, int] | None:
    return next(iter(_told_of_the_loader(trial, "whole_pass")), None)
