"""Recognises a job's own time-out, and a host that ran on after the watchdog had let it go."""

from __future__ import annotations

import signal
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.ranks.device_position import DevicePosition
from whyidle.model.arrays import Ints
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.timeline import Timeline

# Policies: a job's own time-out is at least this long, and at least this many of its usual steps.
MIN_TIME_OUT_S = 2
MIN_TIME_OUT_STEPS = 3
# NCCL's watchdog ends its kernels before it aborts the process. A policy: the host then runs on
# for this long at most.
TEARDOWN_S = 15
_NCCL_ERROR = "DistBackendError"
# How a child's SIGABRT is passed on: by a shell, and by a launcher that calls sys.exit(-6).
_ABORTED_EXIT_CODES = (128 + signal.SIGABRT, 256 - signal.SIGABRT)


@dataclass(frozen=True)
class JobEnd:
    """What is known of a time-out in the job as a whole."""

    launcher_saw_an_abort: bool  # That does not say in which rank.
    may_have_timed_out: bool


def job_end(run: Run, processes: list[Process]) -> JobEnd:
    saw_an_abort = run.signal == signal.SIGABRT.name or run.exit_code in _ABORTED_EXIT_CODES
    gave_up = (killed_by(each, signal.SIGABRT) or each.error == _NCCL_ERROR for each in processes)
    return JobEnd(saw_an_abort, saw_an_abort or any(gave_up))


def killed_by(process: Process, number: int) -> bool:
    return process.failure is not None and process.failure.returncode == -number


def has_failed_by_itself(process: Process) -> bool:
    return killed_by(process, signal.SIGKILL) or process.error not in (None, _NCCL_ERROR)


def ran_on(
    process: Process, timeline: Timeline, device: DevicePosition, min_time_out_s: float
) -> bool:
    """Return whether its device stood still for long, and was let go just before the end."""
    if not device.is_busy or device.host_mark + 1 == len(timeline):
        return False
    let_go_us = int(timeline.host_us[device.host_mark + 1])
    ran_on_s = (process.last_seen_unix_s or 0) - process.unix_s(let_go_us)
    return let_go_us - device.since_us >= min_time_out_s * 1e6 and ran_on_s < TEARDOWN_S


def shortest_time_out_s(timeline: Timeline, step_ends: Ints) -> float:
    """Return how long a wait must last to be a time-out, given the marks that end steps."""
    steps_us = np.diff(timeline.host_us[step_ends])
    if not len(steps_us):
        return MIN_TIME_OUT_S
    return max(MIN_TIME_OUT_S, MIN_TIME_OUT_STEPS * float(np.median(steps_us)) / 1e6)
