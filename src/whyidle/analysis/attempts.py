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
    # Hosts' clocks may disagree, and their restart counts do. But all end together.
    groups: dict[tuple[int, int], list[Process]] = {}
    for its in by_host.values():
        for from_the_end, generation in enumerate(reversed(_generations(its))):
            groups.setdefault((from_the_end, generation[0].world_size or 0), []).extend(generation)
    attempts = [
        Attempt(world_size, sorted(its, key=lambda process: process.rank or 0))
        for (_, world_size), its in sorted(groups.items(), key=_oldest_first)
    ]
    repeats = (len({p.rank for p in each.processes}) < len(each.processes) for each in attempts)
    return [] if any(repeats) else attempts


def _oldest_first(group: tuple[tuple[int, int], list[Process]]) -> tuple[int, float]:
    (from_the_end, world_size), processes = group
    # A node that left for good is all that remains here of the larger job before.
    return -from_the_end, len(processes) / world_size


def _generations(on_one_host: list[Process]) -> list[list[Process]]:
    generations: list[list[Process]] = []
    for process in sorted(on_one_host, key=lambda process: process.joined_unix_s or 0):
        current = generations[-1] if generations else []
        joined_unix_s = process.joined_unix_s or 0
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
