"""Splits the wait for a loader: for a batch to be made or handed over, or for workers to start."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle import marks
from whyidle.analysis import phases, recognise
from whyidle.analysis.batch_cost import BatchCost, Maker, measure_batch_cost, ready_us
from whyidle.analysis.hotspots import Hotspot, hottest, users_frames
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.profile import Profile
from whyidle.model.run import Fetches, Floats, Ints, Loader, Mask, Process, Timeline, Worker
from whyidle.model.stack import Stack

# `sampling` is the trainer's own work beside the fetch: mostly, choosing the samples.
WAITS = ("making", "handoff", "worker_startup", "sampling")
MAKING, HANDOFF, STARTUP, SAMPLING = range(len(WAITS))
MOST_PASSES = 50


@dataclass(frozen=True)
class Loading:
    loader: Loader
    batches_per_step: float
    cost: BatchCost
    waits_ms: dict[str, float]  # Exposed time per step.
    batches_per_pass: float
    sampling_spot: Hotspot | None
    workers: list[Worker]

    @property
    def step_ms(self) -> float:
        """The shortest step that the workers could keep up with."""
        workers = self.loader.workers
        return self.batches_per_step * self.cost.ms / workers if workers else 0.0


def measure_loading(
    ledger: Ledger, profile: Profile, process: Process, loader: Loader | None
) -> Loading | None:
    if loader is None:
        return None
    keys = [key for key, its in process.loaders.items() if its == loader]
    timeline = max(process.timelines, key=lambda t: np.count_nonzero(_input_of(t, keys)))
    steady = _input_of(timeline, keys)
    if timeline is ledger.timeline:
        steady &= ledger.in_steady & ~ledger.validation
    else:
        steady &= _within(timeline.host_us, ledger.window_us)
    delivers = steady & ~timeline.has(marks.OPENING) & ~np.roll(timeline.has(marks.RAISED), -1)
    passes = [int(key) for key in np.unique(timeline.key[steady])]
    watched = [key for key in passes if any(process.workers.get(key, ()))][-MOST_PASSES:]
    workers = list({id(w): w for key in watched for w in process.workers[key] if w}.values())

    makers = [Maker(w.fetches, _typical(w.fetches, ledger), w.samples) for w in workers]
    if timeline.fetches is not None and not loader.workers:
        makers = [Maker(timeline.fetches, steady[timeline.fetches.mark], timeline.samples)]
    cost = measure_batch_cost(makers)
    if cost is None or not delivers.any():
        return None

    batches_per_step = np.count_nonzero(delivers) / ledger.timed_count
    waits_us = np.zeros(len(WAITS))
    in_next = (profile.phase == phases.INPUT) & profile.where(_beside_the_fetch)
    pinning = in_next & profile.where(recognise.hands_a_batch_over)
    if timeline is not ledger.timeline:
        waits_us[MAKING] = ledger.duration_us[
            (ledger.phase == phases.INPUT) & ledger.in_steady
        ].sum()
    elif loader.workers:
        waits_us = _waits_for_workers(ledger, process, loader, watched, steady, delivers)
        moved_us = profile.own_us[in_next & ~pinning & profile.where(_is_the_users)].sum()
        for wait in (HANDOFF, STARTUP):
            taken_us = min(waits_us[wait], moved_us)
            waits_us[[wait, SAMPLING]] += -taken_us, taken_us
            moved_us -= taken_us
    else:
        host_us = np.diff(timeline.host_us, append=0)[steady].sum()
        made_us = (cost.ms + cost.queue_ms) * 1000 * np.count_nonzero(makers[0].counted)
        making = min(made_us / max(host_us, 1), 1)
        pins = profile.own_us[pinning].sum() / max(profile.own_us[in_next].sum(), 1)
        shares = making, (1 - making) * pins, 0, (1 - making) * (1 - pins)
        waits_us = np.array(shares) * ledger.duration_us[steady].sum()
    return Loading(
        loader=loader,
        batches_per_step=batches_per_step,
        cost=cost,
        waits_ms={name: ledger.per_step_ms(us) for name, us in zip(WAITS, waits_us, strict=True)},
        batches_per_pass=np.count_nonzero(delivers) / len(passes),
        sampling_spot=hottest(profile.weights(in_next & ~pinning)),
        workers=workers,
    )


def _input_of(timeline: Timeline, keys: list[int]) -> Mask:
    return timeline.begins(marks.INPUT) & np.isin(timeline.key, keys)


def _within(times_us: Ints, window_us: tuple[int, int]) -> Mask:
    return (times_us >= window_us[0]) & (times_us < window_us[1])


def _typical(fetches: Fetches, ledger: Ledger) -> Mask:
    """A worker's first batch also pays for opening files and filling caches."""
    later = fetches.index > 0
    steady = later & _within(fetches.start_us, ledger.window_us)
    return steady if steady.any() else later if later.any() else ~later


def _after_the_timed_call(stack: Stack) -> Stack:
    timed = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    return stack[timed[-1] :] if timed else ()


def _beside_the_fetch(stack: Stack) -> bool:
    return bool(stack) and stack[0].function != marks.FETCH_BOUNDARY


def _is_the_users(stack: Stack) -> bool:
    return bool(users_frames(_after_the_timed_call(stack)))


def _waits_for_workers(
    ledger: Ledger,
    process: Process,
    loader: Loader,
    passes: list[int],
    steady: Mask,
    delivers: Mask,
) -> Floats:
    """Workers share the trainer's clock, and take a pass's batches in turn."""
    timeline = ledger.timeline
    is_first = np.zeros(len(timeline), dtype=bool)
    asks = np.flatnonzero(timeline.begins(marks.INPUT) & ~timeline.has(marks.OPENING))
    is_first[asks[np.unique(timeline.key[asks], return_index=True)[1]]] = True
    openings = np.flatnonzero(timeline.begins(marks.INPUT) & timeline.has(marks.OPENING))

    observed_us = np.zeros((2, len(WAITS)))  # For later batches, and for each pass's first.
    for opening in openings[np.isin(timeline.key[openings], passes)]:
        key = int(timeline.key[opening])
        own = asks[timeline.key[asks] == key]
        for worker_id, worker in enumerate(process.workers[key]):
            if worker is not None:
                turns = own[worker_id :: loader.workers]
                at, split_us = _split(timeline, turns, worker.fetches, timeline.host_us[opening])
                exposure = ledger.duration_us[at] * delivers[at] / np.maximum(split_us.sum(1), 1)
                np.add.at(observed_us, is_first[at].astype(int), split_us * exposure[:, None])

    waits_us = np.zeros(len(WAITS))
    waits_us[STARTUP] = ledger.duration_us[steady & ~delivers].sum()  # Starting and stopping.
    for first, shares in enumerate(observed_us):
        shares[MAKING] += not shares.any()
        total_us = ledger.duration_us[delivers & (is_first == first)].sum()
        waits_us += total_us * shares / shares.sum()
    return waits_us


def _split(timeline: Timeline, asks: Ints, fetches: Fetches, opened_us: int) -> tuple[Ints, Floats]:
    """The trainer's waits for one worker's batches in one pass: a row each, a column per wait."""
    firsts = np.flatnonzero((fetches.index == 0) & (fetches.start_us >= opened_us))
    start, stop = np.append(firsts, [len(fetches.index)] * 2)[:2]
    rows = np.arange(start, stop)
    rows = rows[fetches.index[rows] < np.searchsorted(asks, len(timeline) - 1)]
    at = asks[fetches.index[rows]]
    asked_us, given_us = timeline.host_us[at], timeline.host_us[at + 1]
    made_us = np.clip(ready_us(fetches)[rows], asked_us, given_us)
    walls_us = ready_us(fetches) - fetches.start_us
    usual_us = np.mean(walls_us[fetches.index > 0]) if fetches.index.any() else np.inf
    warm_us = np.maximum(fetches.start_us[rows], ready_us(fetches)[rows] - usual_us)
    began_us = np.where(fetches.index[rows] == 0, np.clip(warm_us, asked_us, made_us), asked_us)
    split_us = np.zeros((len(at), len(WAITS)))
    split_us[:, STARTUP], split_us[:, MAKING] = began_us - asked_us, made_us - began_us
    split_us[:, HANDOFF] = given_us - made_us
    return at, split_us
