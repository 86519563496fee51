"""From a trial's diagnosis to the changes that are worth a trial of their own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.changes import ANOMALY, EMPTY_CACHE, GC_COLLECT, NON_BLOCKING, Changes
from whyidle.model.summary import Finding
from whyidle.rules.settings import BF16_SINCE
from whyidle.rules.workers import (
    MOST_WORKERS,
    keep_up_on_average,
    plan_workers,
    threads_to_leave_room,
)
from whyidle.tune.trial import Measured

# A cost under this share of the step cannot be told from noise in a few short trials.
LEAST_SHARE = 0.05
DEEP_PREFETCH = 8
HIGH_GC_THRESHOLD = 1_000_000


class Idea(NamedTuple):
    changes: Changes
    forecast: float | None


def ideas_for(trial: Measured, may_alter_numerics: bool) -> list[Idea]:
    """The most promising first."""
    found = [*_for_the_loader(trial), *_for_the_cores(trial), *_for_the_loop(trial)]
    found += _for_the_copies(trial)
    found += _for_the_model(trial) if may_alter_numerics else ()
    if unsharded(trial):
        found = [idea for idea in found if "num_workers" not in idea.changes]
    return sorted(found, key=lambda idea: -(idea.forecast or 1))


def unsharded(trial: Measured) -> list[str]:
    """Iterable data sets whose samples each worker would repeat."""
    kinds = {fact["kind"] for fact in trial.told("iterable") if fact["line"] == trial.loader_line}
    return sorted(kinds.difference(trial.sharded))


def _finding(trial: Measured, kind: str, cause: str | None = None) -> Finding | None:
    matching = (each for each in trial.report["findings"] if each["kind"] == kind)
    return next((each for each in matching if cause in (None, each["cause"])), None)


def _without(trial: Measured, cost_ms: float) -> float:
    return 1 / max(1 - trial.seen.share(cost_ms), 0.01)


def _for_the_loader(trial: Measured) -> Iterator[Idea]:
    seen, loading = trial.seen, trial.seen.causes.loading
    if loading is None or trial.loader_line is None:
        return
    loader, waits_ms = loading.loader, loading.waits_ms
    matters = {name for name, ms in waits_ms.items() if seen.matters(ms, LEAST_SHARE)}
    if "worker_startup" in matters and not loader.persistent:
        yield Idea({"persistent_workers": True}, _without(trial, waits_ms["worker_startup"]))
    if "handoff" in matters and loader.workers and loading.cost.ms < waits_ms["handoff"]:
        saved_ms = waits_ms["handoff"] - loading.cost.ms * loading.batches_per_step
        yield Idea({"num_workers": 0}, _without(trial, saved_ms))
    if "making" in matters:
        yield from _more_workers(trial, loading)
        if keep_up_on_average(seen, loading) and (loader.prefetch or 2) < DEEP_PREFETCH:
            yield Idea({"prefetch_factor": DEEP_PREFETCH}, _without(trial, waits_ms["making"]))


def _more_workers(trial: Measured, loading: LoaderWaits) -> Iterator[Idea]:
    seen, has = trial.seen, loading.loader.workers
    plan = plan_workers(seen, loading)
    # The forecast may be wrong, so where it advises nothing, a trial still asks.
    workers = plan.workers or 2 * has or 1
    if loading.cost.is_mostly_cpu and seen.cores:
        workers = min(workers, max(math.floor(seen.cores.per_rank), 1))
    elif plan.workers:
        workers = math.ceil(1.5 * workers)  # Waiting is cheap, and its length varies.
    if not has < (workers := min(workers, MOST_WORKERS)):
        return
    changes: Changes = {"num_workers": workers}
    if trial.has_passes and not has:  # Or each pass would now pay for starting them.
        changes["persistent_workers"] = True
    if threads := threads_to_leave_room(seen, loading, workers):
        changes["threads"] = threads
    yield Idea(changes, seen.steady.mean_ms / plan.step_ms if plan.workers else None)


def _for_the_cores(trial: Measured) -> Iterator[Idea]:
    found, cores = _finding(trial, "CPU_CONTENTION"), trial.seen.cores
    if found is None or cores is None:
        return
    loader, whole = trial.seen.steady.loader, max(int(cores.per_rank), 1)
    workers = loader.workers if loader and trial.loader_line else 0
    for threads in dict.fromkeys((whole, max(whole - max(workers, 1), 1))):
        if threads < (cores.threads or 1):
            yield Idea({"threads": threads}, found["speedup"])
    if workers > (fewer := max(whole - 1, 1)):
        yield Idea({"num_workers": fewer}, found["speedup"])


def _for_the_loop(trial: Measured) -> Iterator[Idea]:
    if anomaly := _finding(trial, "DEBUG_MODE", ANOMALY):
        yield Idea({ANOMALY: False}, anomaly["speedup"])
    for part in trial.seen.causes.parts:
        forecast = _without(trial, part.ms)
        if not trial.seen.matters(part.ms, LEAST_SHARE):
            continue
        if part.cause == "empty_cache" and trial.told(EMPTY_CACHE):
            yield Idea({EMPTY_CACHE: False}, forecast)
        elif part.cause == "gc" and trial.told(GC_COLLECT) and GC_COLLECT not in trial.changes:
            yield Idea({GC_COLLECT: False}, forecast)
        elif part.cause == "gc":
            yield Idea({"gc_freeze": True}, None)
            yield Idea({"gc_threshold": HIGH_GC_THRESHOLD}, forecast)


def _for_the_copies(trial: Measured) -> Iterator[Idea]:
    seen, found = trial.seen, _finding(trial, "H2D_BOUND")
    copies, loader = seen.causes.copies, seen.steady.loader
    if copies is None or not (found or seen.matters(copies.time_ms, LEAST_SHARE)):
        return
    changes: Changes = {NON_BLOCKING: True} if copies.blocking else {}
    if loader and trial.loader_line and not loader.pins and not copies.pinned:
        changes["pin_memory"] = True
    if changes:
        yield Idea(changes, found["speedup"] if found else None)


def _for_the_model(trial: Measured) -> Iterator[Idea]:
    seen, process = trial.seen, trial.seen.stats.process
    settings, has_a_model = process.settings, bool(trial.told("model"))
    if not seen.matters(seen.steady.model_ms, 0.3):
        return
    is_recent = (process.compute_capability or 0) >= BF16_SINCE
    if not seen.causes.autocast and (settings.float32_share or 0) >= 0.5:
        if has_a_model and (is_recent or process.device is None):
            yield Idea({"bf16": True}, None)
        if is_recent and not settings.tf32:
            yield Idea({"tf32": True}, None)
    if settings.convolutional and process.compute_capability and not settings.cudnn_benchmark:
        yield Idea({"cudnn_benchmark": True}, None)
    if has_a_model and not process.compiles_us:
        yield Idea({"compile": True}, None)
