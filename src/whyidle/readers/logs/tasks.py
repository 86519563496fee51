"""Counts a node's cards once, though each of its tasks logs them all."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from whyidle.model.arrays import Floats
from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Log
from whyidle.model.readings import Gpu

# Two loggers of one card read the same value in this share of their polls,
SAME_SHARE = 0.8
# or, of what changes between their polls, means that differ by less than this share.
MEAN_TOLERANCE = 0.02
COMPARED_POLLS = 200
COMPARED_TASKS = 64  # The last so many that had cards of their own.

_TASK = re.compile(r"(?:task |rank|default)\d+$")
_STEADY = ("memory_total_bytes", "memory_used_bytes", "temperature_c")
_CHANGING = ("util_pct", "power_w")


def names_a_task(source: str) -> bool:
    return bool(_TASK.search(source))


def with_shared_cards_once(log: Log) -> Log:
    """Return the log, whose hosts are tasks, less each task that read what an earlier one did."""
    by_task: dict[str | None, list[Gpu]] = {}
    for gpu in log.gpus:
        by_task.setdefault(gpu.host, []).append(gpu)
    if len(by_task) < 2 or all(gpu.uuid for gpu in log.gpus):
        return log
    nodes: list[list[Gpu]] = []
    for gpus in by_task.values():
        if not any(_are_one_node(gpus, node) for node in nodes[-COMPARED_TASKS:]):
            nodes.append(gpus)
    gpus = [gpu for node in nodes for gpu in node]
    what = f"whether the {len(by_task)} tasks share GPUs (read as {len(gpus)} in all)"
    why = "Tasks with the same readings are taken to be of one node. Log uuid to be sure."
    return replace(log, gpus=gpus, gaps=[*log.gaps, Gap(GapId.GPU_OF_ROW, what, why)])


def _are_one_node(gpus: list[Gpu], others: list[Gpu]) -> bool:
    """Ranks on two nodes may hold the same memory and be as busy, but differ in heat and power."""
    if [(gpu.index, gpu.name) for gpu in gpus] != [(gpu.index, gpu.name) for gpu in others]:
        return False
    if not all(map(_agree, gpus, others)):
        return False
    return any(map(_is_telling, gpus))


def _is_telling(gpu: Gpu) -> bool:
    has_a_sensor = any((gpu.series.column(name) > 0).any() for name in ("temperature_c", "power_w"))
    return has_a_sensor or bool(np.ptp(gpu.series.column("util_pct")) > 0)


def _agree(gpu: Gpu, other: Gpu) -> bool:
    poll_count = min(len(gpu.series.unix_s), len(other.series.unix_s))
    polls = slice(0, poll_count, 1 + poll_count // COMPARED_POLLS)

    def both(name: str) -> tuple[Floats, Floats]:
        return (
            np.nan_to_num(gpu.series.column(name)[polls]),
            np.nan_to_num(other.series.column(name)[polls]),
        )

    def is_the_same(name: str) -> bool:
        return bool(np.equal(*both(name)).mean() >= SAME_SHARE)

    if not all(map(is_the_same, _STEADY)):
        return False
    if not both("temperature_c")[0].any():
        return all(map(is_the_same, _CHANGING))
    means = (np.mean(both(name), axis=1) for name in _CHANGING)
    return all(np.ptp(pair) <= MEAN_TOLERANCE * pair.max() for pair in means)
