"""The most loader workers that are worth advising, by one rank's cores and memory."""

from __future__ import annotations

import math

from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import last_of, max_of

# Policies. A blocked worker needs no core of its own, but it is still a process to start, feed
# and keep in memory, and storage does not serve any number of readers at once.
BLOCKED_WORKERS_PER_CORE = 2
BLOCKED_WORKERS_ON_ANY_MACHINE = 8
MAX_WORKERS = 32
FREE_MEMORY_SHARE = 0.5  # New workers may take this much of it.
WORKER_BYTES = 256 << 20  # About what a Python process with torch has of its own.


def most_workers(rank: RankFacts, is_mostly_cpu: bool) -> int:
    return min(most_for_the_cores(rank, is_mostly_cpu), most_for_the_memory(rank))


def most_for_the_cores(rank: RankFacts | AttachedRank, is_mostly_cpu: bool) -> int:
    most = BLOCKED_WORKERS_ON_ANY_MACHINE / rank.ranks_on_node
    if rank.cores and is_mostly_cpu:
        most = rank.cores.per_rank
    elif rank.cores:
        most = max(most, BLOCKED_WORKERS_PER_CORE * rank.cores.per_rank)
    return min(max(math.floor(most), 1), MAX_WORKERS)


def most_for_the_memory(rank: RankFacts) -> int:
    free_bytes = _free_bytes(rank)
    if free_bytes is None:
        return MAX_WORKERS
    present = 0
    worker_bytes: float = WORKER_BYTES
    if rank.loader_waits:
        present = rank.loader_waits.loader.workers
        for worker in rank.loader_waits.workers:
            if worker.usage:
                worker_bytes = max(worker_bytes, max_of(worker.usage, "private_bytes") or 0)
    return present + int(FREE_MEMORY_SHARE * free_bytes / rank.ranks_on_node / worker_bytes)


def _free_bytes(rank: RankFacts) -> float | None:
    """Return the least that was free: on the machine, or under the limit of the job's cgroup."""
    limits = (
        (rank.node.host, "ram_used_bytes", "ram_total_bytes"),
        (rank.process.usage, "group_bytes", "group_limit_bytes"),
    )
    free_bytes = []
    for series, used_column, limit_column in limits:
        used_bytes = series and max_of(series, used_column)
        limit_bytes = series and last_of(series, limit_column)
        if used_bytes and limit_bytes:
            free_bytes.append(max(limit_bytes - used_bytes, 0))
    return min(free_bytes, default=None)
