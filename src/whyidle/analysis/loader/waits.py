"""Splits the wait for a loader: for a batch to be made or handed over, or for workers to start."""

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
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import Hotspot, hottest, users_frames
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Fetches, Floats, Ints, Loader, Mask, Process, Timeline, Worker
from whyidle.model.stack import Stack

# `sampling` is the trainer's own work beside the fetch: mostly, choosing the samples.
WAITS = ("making", "handoff", "worker_startup", "sampling")
MAKING, HANDOFF, STARTUP, SAMPLING = range(len(WAITS))


class WorkerWaits(NamedTuple):
    totals_us: Floats  # Exposed, by WAITS.
    # Busy workers also answer slowly. This much of the hand-off would remain if they were idle.
    lasting_handoff_share: float


def split_waits(
    table: StepTable,
    passes: dict[int, list[Worker | None]],
    workers: int,
    steady: Mask,
    delivers: Mask,
) -> WorkerWaits:
    """`steady` marks the loader's calls that count, and `delivers` those that gave a batch."""
    timeline = table.timeline
    asks = np.flatnonzero(timeline.begins(marks.INPUT) & ~timeline.has(marks.OPENING))
    is_first = np.zeros(len(timeline), dtype=bool)
    keys, firsts = np.unique(timeline.key[asks], return_index=True)
    is_first[asks[firsts]] = [not timeline.trimmed.fetches.get(key) for key in keys]

    observed_us = np.zeros((2, len(WAITS)))  # For later batches, and for each pass's first.
    handoffs_us = []
    for at, split_us in _observed(timeline, asks, passes, workers):
        exposure = table.duration_us[at] * delivers[at] / np.maximum(split_us.sum(axis=1), 1)
        np.add.at(observed_us, is_first[at].astype(int), split_us * exposure[:, None])
        handoffs_us += split_us[delivers[at], HANDOFF].tolist()

    totals_us = np.zeros(len(WAITS))
    totals_us[STARTUP] = table.duration_us[steady & ~delivers].sum()  # Starting and stopping.
    for first, shares in enumerate(observed_us):
        shares[MAKING] += not shares.any()
        totals_us += table.duration_us[delivers & (is_first == first)].sum() * shares / shares.sum()
    lasting = np.quantile(handoffs_us, 0.05) / np.mean(handoffs_us) if any(handoffs_us) else 1
    return WorkerWaits(totals_us, min(float(lasting), 1))


def _observed(
    timeline: Timeline, asks: Ints, passes: dict[int, list[Worker | None]], workers: int
) -> Iterator[tuple[Ints, Floats]]:
    openings = np.flatnonzero(timeline.begins(marks.INPUT) & timeline.has(marks.OPENING))
    opened_us = dict(zip(timeline.key[openings].tolist(), timeline.host_us[openings], strict=True))
    for key, its_workers in passes.items():
        own = asks[(timeline.key[asks] == key) & (asks < len(timeline) - 1)]
        trimmed = timeline.trimmed.fetches.get(key)
        if not len(own) or (key not in opened_us and trimmed is None):
            continue
        for worker_id, fetches in enumerate(its and its.fetches for its in its_workers):
            if fetches:
                rows = _rows_of_a_pass(fetches, opened_us.get(key), timeline.host_us[own[0]])
                turns = fetches.index[rows] * workers + worker_id - (trimmed or 0)
                is_seen = (turns >= 0) & (turns < len(own))
                yield _split(timeline, own[turns[is_seen]], fetches, rows[is_seen])


def _rows_of_a_pass(fetches: Fetches, opened_us: int | None, asked_us: int) -> Ints:
    """The first pass since the opening or, if that was forgotten, the one under way."""
    firsts = np.flatnonzero(fetches.index == 0)
    bounds = np.concatenate([[0], firsts, [len(fetches.index)] * 2])
    if opened_us is None:
        which = np.count_nonzero(fetches.start_us[firsts] <= asked_us)
    else:
        which = np.count_nonzero(fetches.start_us[firsts] < opened_us) + 1
    return np.arange(bounds[which], bounds[which + 1])


def _split(timeline: Timeline, at: Ints, fetches: Fetches, rows: Ints) -> tuple[Ints, Floats]:
    """The trainer's waits for some of a worker's batches: a row each, a column per wait."""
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


MOST_PASSES = 50


@dataclass(frozen=True)
class LoaderWaits:
    loader: Loader
    batches_per_step: float
    cost: BatchCost
    waits_ms: dict[str, float]  # Exposed time per step.
    passing_handoff_ms: float  # The part of the hand-off that workers with time to spare avoid.
    batches_per_pass: float
    sampling_spot: Hotspot | None
    workers: list[Worker]

    @property
    def step_ms(self) -> float:
        """The shortest step that the workers could keep up with."""
        workers = self.loader.workers
        return self.batches_per_step * self.cost.ms / workers if workers else 0.0


def measure_loader_waits(
    table: StepTable, profile: StackSamples, process: Process, loader: Loader | None
) -> LoaderWaits | None:
    if loader is None:
        return None
    keys = [key for key, its in process.loaders.items() if its == loader]
    timeline = max(process.timelines, key=lambda t: np.count_nonzero(_input_of(t, keys)))
    steady = _input_of(timeline, keys)
    if timeline is table.timeline:
        steady &= table.in_steady & ~table.validation
    else:
        steady &= _within(timeline.host_us, table.window_us)
    delivers = steady & ~timeline.has(marks.OPENING) & ~np.roll(timeline.has(marks.RAISED), -1)
    passes = [int(key) for key in np.unique(timeline.key[steady])]
    watched = [key for key in passes if any(process.workers.get(key, ()))][-MOST_PASSES:]
    workers = list({id(w): w for key in watched for w in process.workers[key] if w}.values())

    makers = [BatchProducer(w.fetches, _typical(w.fetches, table), w.samples) for w in workers]
    if timeline.fetches is not None and not loader.workers:
        sampled = steady[timeline.samples.mark] if timeline.samples else None
        makers = [
            BatchProducer(
                timeline.fetches, steady[timeline.fetches.mark], timeline.samples, sampled
            )
        ]
    cost = measure_batch_cost(makers)
    if cost is None or not delivers.any():
        return None

    beside = (profile.phase == phases.INPUT) & profile.where(_beside_the_fetch)
    receiving = beside & profile.where(classify.hands_a_batch_over)
    waits_us, lasting_share = np.zeros(len(WAITS)), 1.0
    if timeline is not table.timeline:
        waits_us[MAKING] = table.phases_us[table.timed, phases.INPUT].sum()
    elif loader.workers:
        by_pass = {key: process.workers[key] for key in watched}
        waits_us, lasting_share = split_waits(table, by_pass, loader.workers, steady, delivers)
        # The user's sampler runs in the trainer, where it passes for one of these.
        sampling_us = profile.own_us[beside & ~receiving & profile.where(_is_the_users)].sum()
        for wait in (HANDOFF, STARTUP):
            moved_us = min(waits_us[wait], sampling_us - waits_us[SAMPLING])
            waits_us[[wait, SAMPLING]] += -moved_us, moved_us
    else:
        host_us = table.host_duration_us[steady].sum()
        made_us = (cost.ms + cost.queue_ms) * 1000 * np.count_nonzero(delivers)
        making = min(made_us / max(host_us, 1), 1)
        pins = profile.own_us[receiving].sum() / max(profile.own_us[beside].sum(), 1)
        waits_us[[MAKING, HANDOFF, SAMPLING]] = (
            making,
            (1 - making) * pins,
            (1 - making) * (1 - pins),
        )
        waits_us *= table.duration_us[steady].sum()
    return LoaderWaits(
        loader=loader,
        batches_per_step=np.count_nonzero(delivers) / table.timed_count,
        cost=cost,
        waits_ms={name: table.per_step_ms(us) for name, us in zip(WAITS, waits_us, strict=True)},
        passing_handoff_ms=table.per_step_ms(waits_us[HANDOFF] * (1 - lasting_share)),
        batches_per_pass=np.count_nonzero(delivers) / len(passes),
        sampling_spot=hottest(profile.weights(beside & ~receiving)),
        workers=workers,
    )


def _input_of(timeline: Timeline, keys: list[int]) -> Mask:
    found = timeline.begins(marks.INPUT)
    found[found] = np.isin(timeline.key[found], keys)
    return found


def _within(times_us: Ints, window_us: tuple[int, int]) -> Mask:
    return (times_us >= window_us[0]) & (times_us < window_us[1])


def _typical(fetches: Fetches, table: StepTable) -> Mask:
    """A worker's first batch also pays for opening files and filling caches."""
    later = fetches.index > 0
    steady = later & _within(fetches.start_us, table.window_us)
    return steady if steady.any() else later if later.any() else ~later


def _after_the_timed_call(stack: Stack) -> Stack:
    timed = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    return stack[timed[-1] :] if timed else ()


def _beside_the_fetch(stack: Stack) -> bool:
    return bool(stack) and not is_in_a_fetch(stack)


def _is_the_users(stack: Stack) -> bool:
    return bool(users_frames(_after_the_timed_call(stack)))
