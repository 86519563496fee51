"""Splits the wait for a loader: for a batch to be made or handed over, or for workers to start."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle import marks
from whyidle.analysis import phases, recognise
from whyidle.analysis.batch_cost import BatchCost, Maker, is_in_a_fetch, measure_batch_cost
from whyidle.analysis.hotspots import Hotspot, hottest, users_frames
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.profile import Profile
from whyidle.analysis.worker_waits import HANDOFF, MAKING, SAMPLING, STARTUP, WAITS, split_waits
from whyidle.model.run import Fetches, Ints, Loader, Mask, Process, Timeline, Worker
from whyidle.model.stack import Stack

MOST_PASSES = 50


@dataclass(frozen=True)
class Loading:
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
        sampled = steady[timeline.samples.mark] if timeline.samples else None
        makers = [Maker(timeline.fetches, steady[timeline.fetches.mark], timeline.samples, sampled)]
    cost = measure_batch_cost(makers)
    if cost is None or not delivers.any():
        return None

    beside = (profile.phase == phases.INPUT) & profile.where(_beside_the_fetch)
    receiving = beside & profile.where(recognise.hands_a_batch_over)
    waits_us, lasting_share = np.zeros(len(WAITS)), 1.0
    if timeline is not ledger.timeline:
        waits_us[MAKING] = ledger.phases_us[ledger.timed, phases.INPUT].sum()
    elif loader.workers:
        by_pass = {key: process.workers[key] for key in watched}
        waits_us, lasting_share = split_waits(ledger, by_pass, loader.workers, steady, delivers)
        # The user's sampler runs in the trainer, where it passes for one of these.
        sampling_us = profile.own_us[beside & ~receiving & profile.where(_is_the_users)].sum()
        for wait in (HANDOFF, STARTUP):
            moved_us = min(waits_us[wait], sampling_us - waits_us[SAMPLING])
            waits_us[[wait, SAMPLING]] += -moved_us, moved_us
    else:
        host_us = ledger.host_duration_us[steady].sum()
        made_us = (cost.ms + cost.queue_ms) * 1000 * np.count_nonzero(delivers)
        making = min(made_us / max(host_us, 1), 1)
        pins = profile.own_us[receiving].sum() / max(profile.own_us[beside].sum(), 1)
        waits_us[[MAKING, HANDOFF, SAMPLING]] = (
            making,
            (1 - making) * pins,
            (1 - making) * (1 - pins),
        )
        waits_us *= ledger.duration_us[steady].sum()
    return Loading(
        loader=loader,
        batches_per_step=np.count_nonzero(delivers) / ledger.timed_count,
        cost=cost,
        waits_ms={name: ledger.per_step_ms(us) for name, us in zip(WAITS, waits_us, strict=True)},
        passing_handoff_ms=ledger.per_step_ms(waits_us[HANDOFF] * (1 - lasting_share)),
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


def _typical(fetches: Fetches, ledger: Ledger) -> Mask:
    """A worker's first batch also pays for opening files and filling caches."""
    later = fetches.index > 0
    steady = later & _within(fetches.start_us, ledger.window_us)
    return steady if steady.any() else later if later.any() else ~later


def _after_the_timed_call(stack: Stack) -> Stack:
    timed = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    return stack[timed[-1] :] if timed else ()


def _beside_the_fetch(stack: Stack) -> bool:
    return bool(stack) and not is_in_a_fetch(stack)


def _is_the_users(stack: Stack) -> bool:
    return bool(users_frames(_after_the_timed_call(stack)))
