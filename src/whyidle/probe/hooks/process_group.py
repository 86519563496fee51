"""Joining and leaving the process group. Only a process that joins one gets further hooks."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Any

import torch

from whyidle import journal, probe
from whyidle.journal import marks
from whyidle.probe.hooks import collectives, ddp_wait
from whyidle.probe.hooks.collectives import guard
from whyidle.probe.recorder import recorder
from whyidle.probe.trainer import JOINED_RANKS, training


def _follow_the_group() -> None:
    dist = torch.distributed
    if not dist.is_initialized():
        recorder.note("left", unix_s=time.time())
        recorder.flush()  # Ray kills its workers next.
        return
    lane = recorder.lane()
    if lane is None or dist.get_world_size() < 2:
        return
    recorder.note("joined", unix_s=time.time(), rank=dist.get_rank(), ranks=dist.get_world_size())
    collectives.install()
    ddp_wait.install()
    training.saw(lane, JOINED_RANKS)
    lane.mark(marks.TICK)  # Stack samples need a mark to follow, and a job can hang before any.
    _list_for_the_machine_sampler()


def _list_for_the_machine_sampler() -> None:
    """Under srun, most of a node's ranks do not descend from the launcher that samples it."""
    path = os.path.join(probe.run_folder or "", journal.FOLDER, journal.of_this_host(journal.TASKS))
    with contextlib.suppress(OSError), open(path, "a", encoding="ascii") as file:
        file.write(f"{os.getpid()}\n")


def install() -> None:
    if not torch.distributed.is_available():
        return
    c10d: Any = torch.distributed.distributed_c10d
    original = c10d._update_default_pg

    @functools.wraps(original)
    def update_default_pg(group: Any) -> None:
        original(group)
        guard.run(_follow_the_group)

    c10d._update_default_pg = update_default_pg
    if torch.distributed.is_initialized():
        _follow_the_group()
