"""Runs each sampler on its own thread, so that a driver call that hangs stops no other."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from whyidle.journal import Notes
from whyidle.model.gaps import Gap, GapId

# Short jobs need enough samples, and long ones small files.
EARLY_PERIOD_S = 0.2
LATE_PERIOD_S = 1.0
EARLY_FOR_S = 60
# A reading of the host takes over a millisecond, so it slows down once the job may be training.
HOST_PERIOD_S = 0.4
HOST_EARLY_FOR_S = 2
STOP_TIMEOUT_S = 0.5  # A sampler that is stuck is left behind.

_GAP_TITLES = {
    GapId.GPU_READINGS: "GPU readings",
    GapId.HOST_READINGS: "host readings",
    GapId.CONDITIONS: "the run's conditions",
}

Source = Callable[[], Iterator[Notes]]


class Samplers:
    """The sampling threads. Each passes its notes to `write`, and a failure becomes a gap."""

    def __init__(self, write: Callable[[Notes], None]) -> None:
        self._write = write
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def follow_a_job(self, pid: int, rank_pids_file: Path, command: list[str] | None) -> None:
        """`command` is None if the job was not started here, and so has other conditions."""
        self._start(GapId.GPU_READINGS, lambda: _gpus(with_programs=False))
        self._start(GapId.HOST_READINGS, lambda: _host_and_job(pid, rank_pids_file))
        if command:
            self._start(GapId.CONDITIONS, lambda: _conditions(command))

    def follow_the_machine(self) -> None:
        self._start(GapId.GPU_READINGS, lambda: _gpus(with_programs=True))
        self._start(GapId.HOST_READINGS, _host)

    def stop(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, gap_id: GapId, source: Source) -> None:
        thread = threading.Thread(target=self._run, args=(gap_id, source), daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run(self, gap_id: GapId, source: Source) -> None:
        # Under whyidle.start(), signals belong to the job's threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._record(source, is_the_host=gap_id is GapId.HOST_READINGS)
        except Exception as error:  # noqa: BLE001  (No traceback of ours in the job's output.)
            gap = Gap(gap_id, _GAP_TITLES[gap_id], f"{type(error).__name__}: {error}")
            self._write([gap.as_note()])

    def _record(self, source: Source, is_the_host: bool) -> None:
        started_s = time.monotonic()
        period_s = EARLY_PERIOD_S
        for notes in source():
            timing = {"unix_s": round(time.time(), 3), "period_s": period_s}
            self._write([(name, {**timing, **fields}) for name, fields in notes])
            age_s = time.monotonic() - started_s
            if age_s > EARLY_FOR_S:
                period_s = LATE_PERIOD_S
            elif is_the_host and age_s > HOST_EARLY_FOR_S:
                period_s = HOST_PERIOD_S
            if self._stopping.wait(period_s):
                return


# Imported on the samplers' threads, so that the job is not kept waiting.
def _gpus(with_programs: bool) -> Iterator[Notes]:
    from whyidle.launch.samplers.nvml_subprocess import sample_gpus_in_subprocess

    return sample_gpus_in_subprocess(with_programs)


def _conditions(command: list[str]) -> Iterator[Notes]:
    from whyidle.launch.samplers.conditions import conditions_of, revision

    yield [("conditions", {"found": {**conditions_of(command), **revision()}})]


def _host() -> Iterator[Notes]:
    from whyidle.launch.samplers.host import sample_host

    return sample_host(None)


def _host_and_job(pid: int, rank_pids_file: Path) -> Iterator[Notes]:
    from whyidle.launch.samplers.host import sample_host
    from whyidle.launch.samplers.job_cpu import JobCpu

    return sample_host(JobCpu(pid, rank_pids_file))
