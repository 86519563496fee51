"""Sorts a run's ranks into attempts: torchrun starts them all again when one fails."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle.model.run import Process


@dataclass(frozen=True)
class Attempt:
    world_size: int
    processes: list[Process]  # By rank.

    @property
    def failed(self) -> bool:
        """A script that runs one job after another has attempts too, and none of them did."""
        return any(process.failure or process.error for process in self.processes)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {process.rank for process in self.processes})


def find_attempts(processes: list[Process]) -> list[Attempt]:
    """The last comes last. There are none if several jobs ran at once, and cannot be told apart."""
    by_host: dict[str, list[Process]] = {}
    for process in processes:
        if process.world_size:
            by_host.setdefault(process.host, []).append(process)
    # Hosts' clocks may disagree, and their restart counts do. But most end together.
    groups: dict[tuple[int, int], dict[int | None, Process]] = {}
    # The last host to join comes first: where a node was replaced, it holds the ranks at the end.
    for its in sorted(by_host.values(), key=lambda its: -max(map(_joined_unix_s, its))):
        from_the_end = 0
        for generation in reversed(_generations(its)):
            own, size = {process.rank: process for process in generation}, generation[0].world_size
            while taken := own.keys() & groups.get((from_the_end, size or 0), {}).keys():
                rank = taken.pop()
                if _overlap(own[rank], groups[from_the_end, size or 0][rank]):
                    return []
                from_the_end += 1
            if len(own) < len(generation):
                return []
            groups.setdefault((from_the_end, size or 0), {}).update(own)
            from_the_end += 1
    return [
        Attempt(world_size, sorted(its.values(), key=lambda process: process.rank or 0))
        for (_, world_size), its in sorted(groups.items(), key=_oldest_first)
    ]


def _joined_unix_s(process: Process) -> float:
    return process.joined_unix_s or 0


def _overlap(earlier: Process, later: Process) -> bool:
    """By over half of the earlier one's time, which leaves room for skew."""
    return _joined_unix_s(later) < (_joined_unix_s(earlier) + (earlier.last_seen_unix_s or 0)) / 2


def _oldest_first(group: tuple[tuple[int, int], dict[int | None, Process]]) -> tuple[int, float]:
    (from_the_end, world_size), processes = group
    # A node that left for good is all that remains here of the larger job before.
    return -from_the_end, len(processes) / world_size


def _generations(on_one_host: list[Process]) -> list[list[Process]]:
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
