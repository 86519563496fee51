"""CPU_CONTENTION: another thread of the job holds the GIL, and the training thread waits for it."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.gil import GilWait, measure_gil_wait
from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.claims import Bucket, Claim, Fix
from whyidle.model.kinds import CPU_CONTENTION
from whyidle.rules.earlier import Earlier
from whyidle.rules.input.input_bound import LARGE_INPUT_SHARE
from whyidle.rules.machine.exposed_wait import gain_without_wait
from whyidle.rules.wording import of_the_step, place
from whyidle.units import count

# A policy, as for input: below this share of the step, the cure rarely repays the change.
MIN_GIL_SHARE = 0.15
# Allowances: the rest of the step can take this many times as long once the thread is a process,
MOST_REST_RATIO = 1.3
# or only this many, since each wait also leaves the caches cold.
LEAST_REST_RATIO = 0.65


def gil_contention(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise CPU_CONTENTION when waiting for the GIL costs 15% of a step or more."""
    rank = facts.rank
    if rank is None:
        return
    wait = measure_gil_wait(rank)
    if wait is None or _sets_the_pace(rank, wait):
        return
    wait_ms = wait.share * rank.step.ms
    rest_ms = rank.step.ms - wait_ms
    least_ms = max(rank.step.ms - MOST_REST_RATIO * rest_ms, wait_ms / 2)
    least_ms = min(least_ms, (wait.share - wait.queued_share) * rank.step.ms)
    most_ms = min(rank.step.ms - LEAST_REST_RATIO * rest_ms, 1.5 * wait_ms)
    gain = gain_without_wait(rank, wait_ms, least_ms, most_ms)
    if not rank.step.matters(gain.ms, MIN_GIL_SHARE):
        return
    yield Claim(
        CPU_CONTENTION,
        f"{rank.step.share(gain.ms):.0%} of each step waits for another thread to release the GIL.",
        f"{_holders(wait)} Python's global interpreter lock, mostly in "
        f"{place(wait.spot, 'a library')}. The training thread needs it back after each operator, "
        f"and waits for {of_the_step(rank, wait_ms)}.",
        (_fix(wait),),
        cause="gil",
        where=wait.spot.where,
        lost_ms=gain.ms,
        gain=gain,
        explains=_explained_ms(wait, wait_ms),
    )


def _sets_the_pace(rank: RankFacts, wait: GilWait) -> bool:
    """Return whether the trainer waits for that thread's results anyway, which other rules tell."""
    if wait.loads_batches and rank.step.matters(rank.phase_ms("input"), LARGE_INPUT_SHARE):
        return True
    return wait.is_awaited and wait.blocked_share >= LARGE_INPUT_SHARE


def _holders(wait: GilWait) -> str:
    if wait.thread_count > 1:
        return f'The thread "{wait.thread}" and {count(wait.thread_count - 1, "other")} hold'
    return f'The thread "{wait.thread}" holds'


def _fix(wait: GilWait) -> Fix:
    if wait.loads_batches:
        return Fix("Load in worker processes, and not in a thread: give the DataLoader workers.")
    return Fix(
        "Move that thread's work to another process (multiprocessing, or a ProcessPoolExecutor), "
        "or do it less often."
    )


def _explained_ms(wait: GilWait, wait_ms: float) -> dict[Bucket, float]:
    explains = {Bucket(phase): share * wait_ms for phase, share in wait.phase_shares.items()}
    in_the_model = (Bucket.BACKWARD, Bucket.OPTIMIZER)  # LAUNCH_BOUND takes forward's off itself.
    explains[Bucket.LAUNCHES] = sum(explains.get(bucket, 0.0) for bucket in in_the_model)
    return explains
