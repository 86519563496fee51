"""Splits the trainer's wait for a DataLoader by what it waited for.

A batch is first made, and then handed over to the trainer. Workers also have to start, and the
sampler runs in the trainer itself. With workers, each wait is matched to the worker's own record
of that batch. Without them, the wait is split by the batch's cost and by stack samples.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whyidle.analysis.loader.batch_cost import (
    BatchCost,
    BatchProducer,
    is_in_a_fetch,
    measure_batch_cost,
    ready_us,
)
from whyidle.analysis.loader.shards import Shares, WorkerUse, measure_worker_use, shares_by_pass
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import Hotspot, hottest, users_frames
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Loader, Process, Worker
from whyidle.model.stack import Stack
from whyidle.model.timeline import Fetches, Timeline

# `sampling` is the trainer's own work beside the fetch: mostly, choosing the samples.
WAITS = ("making", "handoff", "worker_startup", "sampling")
MAKING, HANDOFF, STARTUP, SAMPLING = range(len(WAITS))

MAX_PASSES = 50  # Only the workers of this many last passes are looked at.
# The quickest hand-offs show how long one takes when the worker has nothing else to do.
IDLE_HANDOFF_QUANTILE = 0.05


@dataclass(frozen=True)
class LoaderWaits:
    """What one loader's batches cost, and what the trainer waited for."""

    loader: Loader
    batches_per_step: float
    cost: BatchCost
    waits_ms: dict[str, float]  # Exposed time per step, by WAITS.
    passing_handoff_ms: float  # The part of the hand-off that workers with time to spare avoid.
    batches_per_pass: float
    sampling_spot: Hotspot | None
    workers: list[Worker]
    worker_use: WorkerUse | None  # Only of a stream, some of whose workers ran dry.
    passes_per_step: float  # Those that start in the steady state.

    @property
    def busy_workers(self) -> float:
        """Return how many of the workers have data to read, on average."""
        if self.worker_use:
            return self.worker_use.busy
        return self.loader.workers

    @property
    def step_ms(self) -> float:
        """Return the shortest step that the workers could keep up with."""
        if not self.loader.workers:
            return 0.0
        return self.batches_per_step * self.cost.ms / self.busy_workers

    @property
    def made_batches_per_s(self) -> float | None:
        """Return the loader's pace as it is set up, were the model to take no time."""
        making_ms = self.cost.ms + self.cost.queue_ms
        in_trainer_ms = (
            self.waits_ms["handoff"] + self.waits_ms["sampling"]
        ) / self.batches_per_step
        batch_ms = making_ms + in_trainer_ms
        if self.loader.workers:
            in_trainer_ms -= self.passing_handoff_ms / self.batches_per_step
            batch_ms = max(making_ms / self.busy_workers, in_trainer_ms)
            batch_ms += self.waits_ms["worker_startup"] / self.batches_per_step
        if not batch_ms:
            return None
        return 1000 / batch_ms

    def needed_batches_per_s(self, steady: SteadyState) -> float | None:
        """Return the pace at which the loop would take batches, if it never waited for one."""
        fed_ms = steady.mean_ms - steady.phases_ms.get("input", 0.0)
        if fed_ms <= 0:
            return None
        return 1000 * self.batches_per_step / fed_ms


class _LoaderCalls(NamedTuple):
    """A loader's calls, on the timeline of the thread that made most of them."""

    timeline: Timeline
    steady: Mask  # The calls in the steady state.
    delivers: Mask  # Those of them that gave a batch.
    weights: Floats | Mask  # For each mark: how many it stands for.

    def count(self, where: Mask) -> int:
        return int(self.weights[where].sum())


def measure_loader_waits(
    table: StepTable, samples: StackSamples, process: Process, loader: Loader | None
) -> LoaderWaits | None:
    """Return None unless the loader gave batches in the steady state, and their cost is known."""
    if loader is None:
        return None
    calls = _find_calls(table, process, loader)
    passes = np.unique(calls.timeline.key[calls.steady]).tolist()
    watched = [key for key in passes if any(process.workers.get(key, ()))][-MAX_PASSES:]
    workers_by_pass = {key: process.workers[key] for key in watched}
    workers = _distinct_workers(workers_by_pass)
    cost = measure_batch_cost(_producers(table, calls, loader, workers))
    batch_count = calls.count(calls.delivers)
    if cost is None or not batch_count:
        return None

    outside_fetch = (samples.phase == phases.INPUT) & samples.where(_is_outside_a_fetch)
    receiving = outside_fetch & samples.where(classify.hands_a_batch_over)
    sampling = outside_fetch & ~receiving
    lasting_share = 1.0
    shares = shares_by_pass(process, loader.workers, watched)
    if calls.timeline is not table.timeline:
        waits_us = np.zeros(len(WAITS))
        waits_us[MAKING] = table.phases_us[table.timed, phases.INPUT].sum()
    elif loader.workers:
        waits_us, lasting_share = _split_with_workers(table, calls, workers_by_pass, shares)
        sampler_us = samples.own_us[sampling & samples.where(_runs_user_code)].sum()
        _move_to_sampling(waits_us, sampler_us)
    else:
        receiving_us = samples.own_us[receiving].sum()
        pinning_share = receiving_us / max(samples.own_us[outside_fetch].sum(), 1)
        waits_us = _split_without_workers(table, calls, cost, pinning_share)
    openings = calls.steady & calls.timeline.has(marks.OPENING)
    skipped_passes = calls.count(openings) - np.count_nonzero(openings)
    return LoaderWaits(
        loader=loader,
        batches_per_step=batch_count / table.timed_count,
        cost=cost,
        waits_ms={name: table.per_step_ms(us) for name, us in zip(WAITS, waits_us, strict=True)},
        passing_handoff_ms=table.per_step_ms(waits_us[HANDOFF] * (1 - lasting_share)),
        batches_per_pass=batch_count / (len(passes) + skipped_passes),
        sampling_spot=hottest(samples.weights(sampling)),
        workers=workers,
        worker_use=measure_worker_use(shares, _steady_places(calls, watched)),
        passes_per_step=calls.count(openings) / table.timed_count,
    )


def _requests(timeline: Timeline) -> Ints:
    """Return the marks at which a loader is asked for a batch."""
    return np.flatnonzero(timeline.begins(marks.INPUT) & ~timeline.has(marks.OPENING))


def _places(timeline: Timeline, requests: Ints, key: int) -> tuple[Ints, Ints]:
    """Return the requests of one pass, and the place in it of each."""
    own = timeline.key[requests] == key
    if timeline.excerpt:
        return requests[own], timeline.excerpt.request_places[own]
    return requests[own], np.arange(np.count_nonzero(own)) + timeline.trimmed.fetches.get(key, 0)


def _steady_places(calls: _LoaderCalls, keys: list[int]) -> dict[int, Ints]:
    """Return, for each of these passes, the places in it of the steady state's batches."""
    timeline = calls.timeline
    requests = _requests(timeline)
    places = {}
    for key in keys:
        of_pass, its_places = _places(timeline, requests, key)
        places[key] = its_places.repeat(
            calls.delivers[of_pass] * calls.weights[of_pass].astype(int)
        )
    return places


def _find_calls(table: StepTable, process: Process, loader: Loader) -> _LoaderCalls:
    keys = [key for key, other in process.loaders.items() if other == loader]
    timeline = max(process.timelines, key=lambda t: t.count(_input_of(t, keys)))
    steady = _input_of(timeline, keys)
    if timeline is table.timeline:
        steady &= table.in_steady & ~table.validation
        weights = table.weights
    else:
        steady &= _within(timeline.host_us, table.window_us)
        weights = steady
        if timeline.excerpt:  # A thread that fetches may run a model too.
            weights = timeline.excerpt.weights_at(timeline.host_us) * steady.astype(float)
    delivers = steady & ~timeline.has(marks.OPENING) & ~np.roll(timeline.has(marks.RAISED), -1)
    return _LoaderCalls(timeline, steady, delivers, weights)


def _distinct_workers(workers_by_pass: dict[int, list[Worker | None]]) -> list[Worker]:
    """Return each worker once, though a persistent one serves every pass."""
    by_id = {}
    for workers in workers_by_pass.values():
        by_id.update({id(worker): worker for worker in workers if worker})
    return list(by_id.values())


def _producers(
    table: StepTable, calls: _LoaderCalls, loader: Loader, workers: list[Worker]
) -> list[BatchProducer]:
    """Return the workers or, for a loader that has none, the thread that calls it."""
    timeline = calls.timeline
    if loader.workers or timeline.fetches is None:
        return [
            BatchProducer(worker.fetches, _typical_fetches(worker.fetches, table), worker.samples)
            for worker in workers
        ]
    sampled = None
    if timeline.samples:
        sampled = calls.steady[timeline.samples.mark]
    counted = calls.steady[timeline.fetches.mark]
    return [BatchProducer(timeline.fetches, counted, timeline.samples, sampled)]


def _split_without_workers(
    table: StepTable, calls: _LoaderCalls, cost: BatchCost, pinning_share: float
) -> Floats:
    """Return the exposed time by WAITS. `pinning_share` is of the time outside the fetch."""
    host_us = table.total(table.host_duration_us, calls.steady)
    made_us = (cost.ms + cost.queue_ms) * 1000 * calls.count(calls.delivers)
    making_share = min(made_us / max(host_us, 1), 1)
    waits_us = np.zeros(len(WAITS))
    waits_us[MAKING] = making_share
    waits_us[HANDOFF] = (1 - making_share) * pinning_share
    waits_us[SAMPLING] = (1 - making_share) * (1 - pinning_share)
    waits_us *= table.total(table.duration_us, calls.steady)
    return waits_us


def _move_to_sampling(waits_us: Floats, sampler_us: float) -> None:
    """Move the user's sampler's time, which passes for hand-off or start-up, to its own wait."""
    for wait in (HANDOFF, STARTUP):
        moved_us = min(waits_us[wait], sampler_us - waits_us[SAMPLING])
        waits_us[wait] -= moved_us
        waits_us[SAMPLING] += moved_us


def _split_with_workers(
    table: StepTable,
    calls: _LoaderCalls,
    workers_by_pass: dict[int, list[Worker | None]],
    shares: dict[int, Shares],
) -> tuple[Floats, float]:
    """Return the exposed time by WAITS, and the share of the hand-off that idle workers need too.

    Busy workers also answer slowly, so not all of the hand-off would remain if they were idle.
    """
    timeline, steady, delivers, weights = calls
    requests = _requests(timeline)
    is_first = np.zeros(len(timeline), dtype=bool)
    keys, firsts = np.unique(timeline.key[requests], return_index=True)
    is_first[requests[firsts]] = [not timeline.trimmed.fetches.get(key) for key in keys]
    if timeline.excerpt:
        # Of most watched passes it has only the start, so each worker's first batch is set apart.
        worker_count = max((len(each.batches) for each in shares.values()), default=1)
        is_first[requests] = timeline.excerpt.request_places < worker_count

    observed_us = np.zeros((2, len(WAITS)))  # For later batches, and for each pass's first.
    handoffs_us = []
    for at, split_us in _observed_waits(timeline, requests, workers_by_pass, shares):
        exposure = table.duration_us[at] * delivers[at] / np.maximum(split_us.sum(axis=1), 1)
        np.add.at(
            observed_us, is_first[at].astype(int), split_us * (exposure * weights[at])[:, None]
        )
        handoffs_us += split_us[delivers[at], HANDOFF].tolist()

    totals_us = np.zeros(len(WAITS))
    totals_us[STARTUP] = table.total(
        table.duration_us, steady & ~delivers
    )  # Starting and stopping.
    for first, parts in enumerate(observed_us):
        if not parts.any():
            parts[MAKING] = 1
        waited_us = table.total(table.duration_us, delivers & (is_first == first))
        totals_us += waited_us * parts / parts.sum()
    if not any(handoffs_us):
        return totals_us, 1.0
    lasting_share = np.quantile(handoffs_us, IDLE_HANDOFF_QUANTILE) / np.mean(handoffs_us)
    return totals_us, min(float(lasting_share), 1)


def _observed_waits(
    timeline: Timeline,
    requests: Ints,
    workers_by_pass: dict[int, list[Worker | None]],
    shares: dict[int, Shares],
) -> Iterator[tuple[Ints, Floats]]:
    """Yield, for each worker of each pass, the marks that ask for its batches, and their waits."""
    openings = np.flatnonzero(timeline.begins(marks.INPUT) & timeline.has(marks.OPENING))
    opened_us = dict(zip(timeline.key[openings].tolist(), timeline.host_us[openings], strict=True))
    for key, workers in workers_by_pass.items():
        of_pass, places = _places(timeline, requests, key)
        places = places[of_pass < len(timeline) - 1]
        is_cut = timeline.excerpt or key in timeline.trimmed.fetches
        if not len(places) or (key not in opened_us and not is_cut):
            continue
        for worker_id, worker in enumerate(workers):
            if worker is None:
                continue
            fetches = worker.fetches
            rows = _rows_of_a_pass(fetches, opened_us.get(key), timeline.host_us[of_pass[0]])
            batch = shares[key].place_of(worker_id, fetches.index[rows])
            request = np.searchsorted(places, batch).clip(max=len(places) - 1)
            was_requested = places[request] == batch
            at = of_pass[request[was_requested]]
            yield at, _split_waits_us(timeline, at, fetches, rows[was_requested])


def _rows_of_a_pass(fetches: Fetches, opened_us: int | None, asked_us: int) -> Ints:
    """Return a worker's rows for the first pass after iter(loader) was called.

    If that call was left out, they are those of the pass under way at `asked_us`.
    """
    firsts = np.flatnonzero(fetches.index == 0)
    bounds = np.concatenate([[0], firsts, [len(fetches.index)] * 2])
    if opened_us is None:
        which = np.count_nonzero(fetches.start_us[firsts] <= asked_us)
    else:
        which = np.count_nonzero(fetches.start_us[firsts] < opened_us) + 1
    return np.arange(bounds[which], bounds[which + 1])


def _split_waits_us(timeline: Timeline, at: Ints, fetches: Fetches, rows: Ints) -> Floats:
    """Return the waits for some of a worker's batches: a row for each, and a column per wait."""
    asked_us = timeline.host_us[at]
    given_us = timeline.host_us[at + 1]
    made_us = np.clip(ready_us(fetches)[rows], asked_us, given_us)
    walls_us = ready_us(fetches) - fetches.start_us
    usual_us = np.inf
    if fetches.index.any():
        batches = BatchProducer(fetches, fetches.index > 0, None).batches
        usual_us = float(np.average(walls_us, weights=batches))
    # What a worker's first batch takes beyond the usual time is start-up.
    warm_us = np.maximum(fetches.start_us[rows], ready_us(fetches)[rows] - usual_us)
    began_us = np.where(fetches.index[rows] == 0, np.clip(warm_us, asked_us, made_us), asked_us)
    split_us = np.zeros((len(at), len(WAITS)))
    split_us[:, STARTUP] = began_us - asked_us
    split_us[:, MAKING] = made_us - began_us
    split_us[:, HANDOFF] = given_us - made_us
    return split_us


def _input_of(timeline: Timeline, keys: list[int]) -> Mask:
    begins = timeline.begins(marks.INPUT)
    begins[begins] = np.isin(timeline.key[begins], keys)
    return begins


def _within(times_us: Ints, window_us: tuple[int, int]) -> Mask:
    return (times_us >= window_us[0]) & (times_us < window_us[1])


def _typical_fetches(fetches: Fetches, table: StepTable) -> Mask:
    """Return a worker's fetches in the steady state, or else the best that there are.

    Its first batch is left out if possible, since that also opens files and fills caches.
    """
    later = fetches.index > 0
    steady = later & _within(fetches.start_us, table.window_us)
    if steady.any():
        return steady
    if later.any():
        return later
    return ~later


def _after_the_timed_call(stack: Stack) -> Stack:
    timed = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    if not timed:
        return ()
    return stack[timed[-1] :]


def _is_outside_a_fetch(stack: Stack) -> bool:
    return bool(stack) and not is_in_a_fetch(stack)


def _runs_user_code(stack: Stack) -> bool:
    return bool(users_frames(_after_the_timed_call(stack)))
