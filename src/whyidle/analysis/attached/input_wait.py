"""Splits a sampled thread's wait for data, by what it and its workers were doing meanwhile."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.passes import Passes
from whyidle.analysis.attached.thread_time import ThreadTime
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    Weights,
    hottest,
    totals,
    users_frames,
    where_of,
)
from whyidle.model.arrays import Floats, Mask
from whyidle.model.process import Attachment
from whyidle.model.stack import Stack

# Policy: workers that are seen in a fetch for less of the wait than this do not explain it.
MIN_SEEN_SHARE = 0.1
# Policy: workers that make batches for this share of the time are the loader's limit.
SATURATED_SHARE = 0.8


class Wait(Enum):
    """What the training thread waits for."""

    MAKING = auto()
    HANDOFF = auto()
    STARTUP = auto()
    SAMPLING = auto()


@dataclass(frozen=True)
class InputWait:
    """The largest part of the wait for data."""

    wait: Wait
    share: float  # Of the whole wait.
    stage: str | None  # Of making a batch, if that was seen.
    stage_share: float  # Of making it.
    spot: Hotspot | None
    loader_line: str | None
    has_a_loader: bool
    is_made_elsewhere: bool  # In workers, or on another thread.
    workers: int
    is_hf_trainers: bool


@dataclass(frozen=True)
class Feeding:
    """The training thread's rows of input, and the threads and workers that may feed it."""

    trainer: ThreadTime
    rows: Mask
    passes: Passes
    attachment: Attachment
    helpers: list[ThreadTime]  # The process's other threads.
    workers: list[ThreadTime]


def measure_input_wait(feeding: Feeding) -> InputWait | None:
    trainer = feeding.trainer
    rows = feeding.rows
    if not rows.any():
        return None
    in_a_loader = trainer.where(activities.inside_the_loader)
    fetching = trainer.where(activities.inside_the_fetch)
    waiting = rows & ~fetching & trainer.where(activities.waits_on_a_queue)
    sampling = rows & ~fetching & ~waiting & trainer.where(_runs_a_sampler)
    beside = rows & in_a_loader & ~fetching & ~waiting & ~sampling
    starting = _starting(feeding) & (waiting | beside)
    handoff = beside & ~starting & trainer.where(classify.hands_a_batch_over)
    own = rows & ~waiting & ~sampling & ~starting & ~handoff

    producers = _producers(feeding, by_hand=not (waiting & in_a_loader).any())
    if _workers_are_saturated(feeding):
        # A worker hands tensors over from a thread, which needs the GIL that its fetch holds.
        waiting |= handoff
        handoff = np.zeros_like(handoff)
    first_us = _usual_making_us(feeding, producers, starting)
    passing_us = _passing_us(feeding, producers, waiting & ~starting)
    waits_us = {
        Wait.MAKING: trainer.time_us(own | (waiting & ~starting)) + first_us - passing_us,
        Wait.HANDOFF: trainer.time_us(handoff) + passing_us,
        Wait.STARTUP: trainer.time_us(starting) - first_us,
        Wait.SAMPLING: trainer.time_us(sampling),
    }
    wait = max(waits_us, key=waits_us.__getitem__)

    is_made_elsewhere = trainer.time_us(waiting) > trainer.time_us(own)
    stages = _stages(trainer, own, trainer.length_us)
    if is_made_elsewhere:
        stages = _stages_of_producers(trainer, producers, waiting)
    stages_us = {stage: sum(us for _, us in weights) for stage, weights in stages.items()}
    stage = max(stages_us, key=stages_us.__getitem__, default=None)
    spot = hottest(stages.get(stage or "", []))
    if wait is Wait.SAMPLING:
        spot = hottest(trainer.weights(sampling))
    return InputWait(
        wait=wait,
        share=waits_us[wait] / trainer.time_us(rows),
        stage=stage,
        stage_share=stages_us.get(stage or "", 0) / max(sum(stages_us.values()), 1),
        spot=spot,
        loader_line=_loader_line(trainer.weights(rows), feeding.attachment.loaders),
        has_a_loader=bool((rows & in_a_loader).any()),
        is_made_elsewhere=is_made_elsewhere,
        workers=feeding.attachment.worker_count,
        is_hf_trainers=bool((rows & trainer.where(activities.is_under_hf_trainer)).any()),
    )


def _runs_a_sampler(stack: Stack) -> bool:
    return bool(users_frames(activities.inside_the_loader(stack)))


def _starting(feeding: Feeding) -> Mask:
    """Return the passes in which workers start or stop. They hold the wait for a first batch."""
    trainer = feeding.trainer
    number = feeding.passes.number
    births_us = np.array(feeding.attachment.worker_births_us)
    # The first pass may have begun, with its workers, before the first sample.
    longest_us = np.bincount(number, trainer.length_us).max()
    births_us = births_us[births_us >= trainer.start_us[0] - longest_us]
    births = np.searchsorted(trainer.start_us, births_us).clip(1) - 1
    openings = np.flatnonzero(trainer.where(activities.opens_a_pass))
    has_workers = bool(feeding.attachment.worker_count or len(births_us))
    return np.isin(number, number[np.append(births, openings)]) & has_workers


def _workers_are_saturated(feeding: Feeding) -> bool:
    """Return whether they hardly rest, so that a quicker handoff would only mean a longer wait."""
    making_us = 0.0
    sampled_us = 0.0
    for thread in feeding.workers:
        fetching = thread.where(activities.inside_the_fetch)
        if fetching.any():
            making_us += thread.time_us(fetching)
            sampled_us += thread.length_us.sum()
    return making_us > SATURATED_SHARE * sampled_us


Producers = list[tuple[ThreadTime, Mask]]  # Each with its rows that make batches.


def _producers(feeding: Feeding, by_hand: bool) -> Producers:
    """Where the job has a queue of its own, any of its threads at work may be what fills it."""
    threads = [*feeding.workers, *feeding.helpers]
    fetching = [(thread, thread.where(activities.inside_the_fetch)) for thread in threads]
    if not by_hand or any(rows.any() for _, rows in fetching):
        return fetching
    return [
        (thread, thread.where(users_frames) & ~thread.where(activities.waits_on_a_queue))
        for thread in feeding.helpers
    ]


def _usual_making_us(feeding: Feeding, producers: Producers, starting: Mask) -> float:
    """Return the part of the wait for first batches that goes to what every batch costs."""
    trainer = feeding.trainer
    usual_us = 0.0
    for thread, rows in producers:
        during_us = thread.overlap_us(trainer, starting)
        first_us = totals(thread.weights(rows, during_us), where_of)
        later_us = totals(thread.weights(rows, thread.length_us - during_us), where_of)
        usual_us += sum(us for line, us in first_us.items() if later_us[line] >= us / 2)
    at_once = max(min(feeding.attachment.worker_count, len(producers)), 1)
    return min(usual_us / at_once, trainer.time_us(starting))


def _passing_us(feeding: Feeding, producers: Producers, waiting: Mask) -> float:
    """Return the wait in which a finished batch is on its way, and none is being made."""
    trainer = feeding.trainer
    making_us = np.zeros(len(waiting))
    for thread, rows in producers:
        making_us = np.maximum(making_us, trainer.overlap_us(thread, rows))
    passing_us = np.zeros(len(waiting))
    for thread in (*feeding.workers, *feeding.helpers):
        passing_us += trainer.overlap_us(thread, thread.where(activities.passes_a_batch_on))
    return float(np.minimum(passing_us, trainer.length_us - making_us)[waiting].sum())


def _sleeps(stack: Stack) -> bool:
    """On a crowded machine, most of a short sleep is the wait for a core after it."""
    return any({"time", "sleep"} <= frame.uses for frame in stack[-1:])


def _stages(thread: ThreadTime, rows: Mask, time_us: Floats) -> dict[str, Weights]:
    collating = thread.where(classify.collates)
    blocked = thread.blocked | thread.where(_sleeps)
    chosen = {
        "storage": rows & ~collating & blocked,
        "preprocessing": rows & ~collating & ~blocked,
        "collate": rows & collating,
    }
    return {
        stage: [
            (activities.inside_the_fetch(stack) or stack, us)
            for stack, us in thread.weights(its_rows, time_us)
        ]
        for stage, its_rows in chosen.items()
    }


def _stages_of_producers(
    trainer: ThreadTime, producers: Producers, waiting: Mask
) -> dict[str, Weights]:
    """Return what the producers did while the trainer waited, or nothing if little was seen."""
    stages: dict[str, Weights] = {}
    for thread, rows in producers:
        for stage, weights in _stages(thread, rows, thread.overlap_us(trainer, waiting)).items():
            stages.setdefault(stage, []).extend(weights)
    seen_us = sum(us for weights in stages.values() for _, us in weights)
    if seen_us < MIN_SEEN_SHARE * trainer.time_us(waiting):
        return {}
    return stages


def _loader_line(weights: Weights, loaders: dict[str, list[str]]) -> str | None:
    """Return the line that builds the loader, if the source tells, or else the one that loops."""
    callers = totals(weights, lambda stack: tuple(users_frames(activities.above_the_call(stack))))
    frames = callers.most_common(1)[0][0]
    for frame in reversed(frames):
        named = [line for line, names in loaders.items() if not frame.uses.isdisjoint(names)]
        if frame.where in loaders:
            return frame.where
        if len(named) == 1:
            return named[0]
    if len(loaders) == 1:
        return next(iter(loaders))
    return where_of(frames)
