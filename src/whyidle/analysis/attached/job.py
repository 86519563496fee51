"""Picks the ranks among the sampled processes, and compares them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.passes import MIN_PASSES
from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.attached.thread_time import ThreadTime
from whyidle.analysis.stacks.hotspots import users_frames
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Floats
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.summary import PHASES

# A rank's excess must lie this many standard errors from chance.
STANDARD_ERRORS = 2
_IN_THE_MODEL = (Activity.FORWARD, Activity.BACKWARD, Activity.UPDATE)


@dataclass(frozen=True)
class Lag:
    """How far one rank's own work exceeds a typical rank's."""

    rank: AttachedRank
    typical: AttachedRank
    excess_shares: Floats  # By phase.
    sure_share: float  # Their sum, less what chance and waiting for a core explain.


@dataclass(frozen=True)
class AttachedJob:
    """The sampled ranks of one job, or its only process."""

    ranks: list[AttachedRank]
    are_numbered_by_age: bool  # Some have no RANK.
    unrelated_count: int  # Other processes that run a model, and are no ranks.

    @cached_property
    def lags(self) -> list[Lag]:
        """Return every rank's lag, the largest first. There are none unless all of them step."""
        if len(self.ranks) < 2 or not all(rank.is_stepping for rank in self.ranks):
            return []
        ordered = sorted(self.ranks, key=lambda rank: -_own_shares(rank).sum())
        # Not the median: half the ranks may be slow.
        typical = ordered[-1 - (len(ordered) - 1) // 4]
        return [_lag(rank, typical) for rank in ordered if rank is not typical]

    @cached_property
    def pace_setter(self) -> AttachedRank:
        if self.lags:
            return self.lags[0].rank
        return self.ranks[0]

    @cached_property
    def rank(self) -> AttachedRank | None:
        """Return the rank that sets the pace, if the job steps and so can be judged."""
        if all(rank.is_stepping for rank in self.ranks) and not self.pace_setter.only_evaluates:
            return self.pace_setter
        return None

    def all_share(self, phase: str) -> bool:
        """Return whether every rank spends at least half as much in a phase as the pace setter."""
        index = PHASES.index(phase)
        least = min(rank.phase_shares[index] for rank in self.ranks)
        return bool(least >= self.pace_setter.phase_shares[index] / 2)


def _own_shares(rank: AttachedRank) -> Floats:
    """Return its time by phase, less any in which it may wait for others.

    On a GPU, that wait is wherever the host happens to wait for the device.
    """
    own = rank.trainer.phase != phases.COLLECTIVE
    if rank.process.device:
        own = rank.outside_the_model & ~rank.trainer.may_sync
    phase = rank.trainer.phase
    return np.array([rank.share_of(own & (phase == i)) for i in range(len(rank.phase_shares))])


def _lag(rank: AttachedRank, typical: AttachedRank) -> Lag:
    own = _own_shares(rank)
    usual = _own_shares(typical)
    variance = sum(
        max(shares.sum() * (1 - shares.sum()), 0) / each.sample_count
        for shares, each in ((own, rank), (usual, typical))
    )
    sure_share = float((own - usual).sum()) - STANDARD_ERRORS * math.sqrt(variance)
    if rank.cores and typical.cores:
        queue_share = rank.cores.queue_share - typical.cores.queue_share
        sure_share -= max(min(queue_share, (own - usual)[phases.IN_THE_MODEL].sum()), 0)
    if rank.process.device:  # Its own GPU idles meanwhile, while the others' spin in NCCL.
        sure_share = min(sure_share, _idle_share_of_its_card(rank))
    return Lag(rank, typical, own - usual, sure_share)


def _idle_share_of_its_card(rank: AttachedRank) -> float:
    """Where its card is not known, it is taken to be the one that idles most."""
    utils_pct = [gpu["steady_util_pct_mean"] for gpu in rank.gpus]
    known_pct = [util_pct for util_pct in utils_pct if util_pct is not None]
    if rank.cards or not known_pct:
        return rank.idle_share
    return 1 - min(known_pct) / 100


def measure_attached(run: Run) -> AttachedJob | None:
    """Return None unless the run was sampled from outside."""
    threads = {
        process.pid: _threads_trainer_first(process)
        for process in run.processes
        if process.attachment
    }
    candidates = [
        process
        for process in run.processes
        if process.attachment and process.attachment.worker_of is None and threads[process.pid]
    ]
    if not candidates:
        return None
    trainers = {process.pid: threads[process.pid][0] for process in candidates}
    is_distributed = any(
        process.rank is not None or trainers[process.pid].where(activities.is_distributed).any()
        for process in candidates
    )
    running = [each for each in candidates if trainers[each.pid].is_in(*_IN_THE_MODEL).any()]
    chosen = _ranks_among(candidates, trainers)
    if not is_distributed:
        named = [each for each in running if each.pid == run.attached_to]
        chosen = [max(named or running or candidates, key=lambda each: _score(trainers[each.pid]))]
    taken = {process.rank for process in chosen}
    free_numbers = (number for number in itertools.count() if number not in taken)
    ranks = []
    for process in chosen:
        assert process.attachment
        number = process.rank
        if number is None:
            number = next(free_numbers)
        workers = [
            thread
            for other in run.processes
            if other.attachment and other.attachment.worker_of == process.pid
            for thread in threads[other.pid]
        ]
        its_threads = threads[process.pid]
        ranks.append(
            AttachedRank(
                run,
                process,
                process.attachment,
                its_threads,
                workers,
                number,
                ranks_on_node=len(chosen),
                is_a_rank=is_distributed,
            )
        )
    return AttachedJob(
        sorted(ranks, key=lambda rank: rank.number),
        are_numbered_by_age=len(chosen) > 1 and None in taken,
        unrelated_count=sum(all(each is not other for other in chosen) for each in running),
    )


def _ranks_among(candidates: list[Process], trainers: dict[int, ThreadTime]) -> list[Process]:
    """Return the ranks, oldest first, without the helpers that they have started."""
    candidates = sorted(candidates, key=lambda process: (process.started_unix_s, process.pid))
    for sign in range(2):  # In a job that trains, every rank does. Likewise for inference.
        stepping = [each for each in candidates if _score(trainers[each.pid])[sign] >= MIN_PASSES]
        if stepping:
            return stepping
    if any(process.rank is not None for process in candidates):  # Lightning's first has none.
        candidates = [
            each
            for each in candidates
            if each.rank is not None
            or trainers[each.pid].where(activities.is_distributed).any()
            or trainers[each.pid].where(activities.is_under_a_trainer).any()
        ]
    by_rank: dict[object, Process] = {}
    for process in candidates:  # A rank's children have its RANK.
        by_rank.setdefault((process.pid,) if process.rank is None else process.rank, process)
    return list(by_rank.values())


def _threads_trainer_first(process: Process) -> list[ThreadTime]:
    assert process.attachment
    return sorted(map(ThreadTime, process.attachment.threads), key=_score, reverse=True)


def _score(thread: ThreadTime) -> tuple[int, ...]:
    """Return the signs that this thread is the one that trains, strongest first."""
    backward = thread.is_in(Activity.BACKWARD)
    in_the_model = thread.is_in(*_IN_THE_MODEL)
    first = thread.stacks[thread.stack[0]]
    if any((frame.module or "").startswith("torch.") for frame in first[:1]):
        return 0, 0  # On a GPU, autograd's own thread runs hooks and checkpointed layers.
    return (
        int(np.count_nonzero(np.diff(backward))),
        int(np.count_nonzero(np.diff(in_the_model))),
        bool(thread.is_in(*_IN_THE_MODEL, Activity.COLLECTIVE).any()),
        not any(frame.module == "threading" for frame in first[:1]),
        bool(thread.where(users_frames).any()),
    )
