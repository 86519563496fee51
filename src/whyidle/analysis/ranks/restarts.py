"""Sorts a run's ranks into attempts: torchrun starts them all again when one fails."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle.model.process import Process


@dataclass(frozen=True)
class Attempt:
    """The ranks that were started together, and joined one process group."""

    world_size: int
    processes: list[Process]  # By rank.

    @property
    def failed(self) -> bool:
        """Return whether a rank failed. A script that runs job after job has attempts too."""
        return any(process.failure or process.error for process in self.processes)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {process.rank for process in self.processes})


def find_attempts(processes: list[Process]) -> list[Attempt]:
    """Return the attempts, oldest first.

    There are none if several jobs ran at once, since their ranks cannot be told apart.
    """
    # Hosts' clocks may disagree, and their restart counts do. But most end together, so attempts
    # are counted from the end. The key is that count and the world size.
    groups: dict[tuple[int, int], dict[int | None, Process]] = {}
    for on_one_host in _by_host(processes):
        from_the_end = 0
        for generation in reversed(_generations(on_one_host)):
            by_rank = {process.rank: process for process in generation}
            if len(by_rank) < len(generation):
                return []
            size = generation[0].world_size or 0
            # If another host holds one of these ranks, this generation is of an earlier attempt.
            while by_rank.keys() & groups.get((from_the_end, size), {}).keys():
                later = groups[from_the_end, size]
                rank = (by_rank.keys() & later.keys()).pop()
                if _overlap(by_rank[rank], later[rank]):
                    return []
                from_the_end += 1
            groups.setdefault((from_the_end, size), {}).update(by_rank)
            from_the_end += 1
    return [
        Attempt(world_size, sorted(group.values(), key=lambda process: process.rank or 0))
        for (_, world_size), group in sorted(groups.items(), key=_oldest_first)
    ]


def _by_host(processes: list[Process]) -> list[list[Process]]:
    """Return each host's ranks, starting with the host that joined last.

    Where a node was replaced, that is the one which holds its ranks at the end.
    """
    by_host: dict[str, list[Process]] = {}
    for process in processes:
        if process.world_size:
            by_host.setdefault(process.host, []).append(process)
    return sorted(by_host.values(), key=lambda ranks: -max(map(_joined_unix_s, ranks)))


def _joined_unix_s(process: Process) -> float:
    return process.joined_unix_s or 0


def _overlap(earlier: Process, later: Process) -> bool:
    """Return whether they share over half of the earlier one's time, which allows for skew."""
    return _joined_unix_s(later) < (_joined_unix_s(earlier) + (earlier.last_seen_unix_s or 0)) / 2


def _oldest_first(group: tuple[tuple[int, int], dict[int | None, Process]]) -> tuple[int, float]:
    (from_the_end, world_size), processes = group
    # A node that left for good is all that remains here of the larger job before.
    return -from_the_end, len(processes) / world_size


def _generations(on_one_host: list[Process]) -> list[list[Process]]:
    """Return one host's ranks in the sets that ran together, oldest first."""
    generations: list[list[Process]] = []
    for process in sorted(on_one_host, key=_joined_unix_s):
        current = generations[-1] if generations else []
        joined_unix_s = _joined_unix_s(process)
        all_gone = all((other.last_seen_unix_s or 0) <= joined_unix_s for other in current)
        # A rank that was quick to join has made no later mark, but it still has its number.
        replaces = any(
            other.rank == process.rank
            or other.world_size != process.world_size
            or (other.ended_unix_s or joined_unix_s) < process.started_unix_s
            for other in current
        )
        if not current or (all_gone and replaces):
            generations.append([])
        generations[-1].append(process)
    return generations
