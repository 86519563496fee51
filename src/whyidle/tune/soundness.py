"""Whether a faster trial still does the job's work, and what to know before keeping it."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.changes import ALTER_NUMERICS, EMPTY_CACHE, GC_COLLECT, LOADER_OPTIONS, NON_BLOCKING
from whyidle.compare.loss_curves import faults, losses_agree
from whyidle.model.summary import Report
from whyidle.tune import samples
from whyidle.tune.trial import Measured

_CAVEATS = {
    "persistent_workers": "Persistent workers keep their copy of the data set, and do not see "
    "what the trainer changes in it between epochs.",
    NON_BLOCKING: "A pinned tensor must not be changed until its copy is done.",
    **dict.fromkeys(
        (GC_COLLECT, "gc_threshold"),
        "Objects in reference cycles are freed later, tensors included. Watch the memory.",
    ),
    EMPTY_CACHE: "Other processes on the GPU no longer get the cached memory back.",
    **dict.fromkeys(
        ALTER_NUMERICS, "The numerics change, and a short trial checks only the early losses."
    ),
}


def _reports(trials: list[Measured]) -> list[Report]:
    return [trial.report for trial in trials]


def agreement(before: list[Measured], after: list[Measured]) -> bool | None:
    # Trials start from one loss scale.
    return losses_agree(_reports(before), _reports(after), are_scaled_alike=True)[0]


def flaw(before: list[Measured], after: list[Measured]) -> str | None:
    if new := set(faults(_reports(after))) - set(faults(_reports(before))):
        return f"it {min(new)}"
    if _changes_the_loader(after[0]) and (fault := samples.fault(before, after)):
        return fault
    agree = agreement(before, after)
    if agree is False:
        return "its loss curve differs"
    if agree is None and any(name in ALTER_NUMERICS for name in after[0].changes):
        return "it changes numerics, and has too few losses to check"
    return None


def _changes_the_loader(trial: Measured) -> bool:
    return any(name in LOADER_OPTIONS for name in trial.changes)


def caveats(before: list[Measured], after: list[Measured]) -> Iterator[str]:
    yield from dict.fromkeys(_CAVEATS[name] for name in after[0].changes if name in _CAVEATS)
    if _changes_the_loader(after[0]):
        yield from samples.caveats(before, after)
