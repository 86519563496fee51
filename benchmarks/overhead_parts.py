"""Measures whyidle's cost to a job on one core in two parts, each free of the machine's drift.

In the job's own threads it is a difference of CPU times, between copies that take a step each in
turn. In whyidle's threads and launcher it is their CPU time, which needs no comparison.
"""

import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import overhead_job
import psutil
from overhead_turns import JOB, Copy, commands, send

from whyidle import journal, probe
from whyidle.probe.recorder import recorder

SIDES = ("bare", "whyidle", "bare again", "planted")
# The two controls stay young, so they also show what age alone does to a copy's speed.
AGED_SIDES = ("bare", "whyidle")
PLANTED_SHARE = 0.01
# Steps that take microseconds go in longer turns, or each would find the caches cold.
STEPS_PER_TURN = {"tiny model": 20}
WAITS_NS = {"20 ms of waiting": overhead_job.WAIT_S * 1e9}
# A paired difference that is this share of a turn from the median, either way, counts as one-off.
ONE_OFF_SHARE = 0.1


class Added(NamedTuple):
    """What a copy's own threads spent beyond the bare copy's."""

    step_us: float  # Of the bare copy.
    pct: float
    one_off_ms: float  # Such as in the first step, and in the model's sampled steps.


@contextlib.contextmanager
def on_one_core(choose: Callable[[set[int]], int]):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {choose(cores)})
    yield
    os.sched_setaffinity(0, cores)


def cpu_ns(pid: int, thread_id: int) -> int:
    return int(Path(f"/proc/{pid}/task/{thread_id}/schedstat").read_text().split()[0])


def workers_cpu_ns() -> int:
    """Return the CPU time of the workers' main threads, once they have made their next batch."""
    pids = [worker.pid for worker in multiprocessing.active_children()]
    while any(psutil.Process(pid).status() == psutil.STATUS_RUNNING for pid in pids):
        time.sleep(0.004)
    return sum(cpu_ns(pid, pid) for pid in pids)


class JobClock:
    """Runs as fast, for each step of a copy, as the real clock does for a job on its own."""

    def __init__(self) -> None:
        self.added_ns = 0

    def __call__(self) -> int:
        return time.perf_counter_ns() // len(SIDES) + self.added_ns


def run_freely(losses: Iterator, for_s: float, clock: JobClock) -> None:
    """Take steps without waiting for turns, and so with a clock at full speed."""
    began_ns = time.perf_counter_ns()
    elapsed_ns = 0
    while elapsed_ns < for_s * 1e9:
        next(losses)
        elapsed_ns = time.perf_counter_ns() - began_ns
        clock.added_ns = elapsed_ns - elapsed_ns // len(SIDES)


def take_turns(job: str, side: str, folder: str, age_s: float, driver: Connection) -> None:
    clock = JobClock()
    if side == "whyidle":
        recorder.clock_ns = clock
        os.mkdir(f"{folder}/{journal.FOLDER}")
        probe.activate(folder)
    losses = overhead_job.steps(job)
    if side in AGED_SIDES:
        run_freely(losses, age_s, clock)
    workers_ns = workers_cpu_ns()
    driver.send(0)
    while driver.recv():
        began_ns = time.thread_time_ns()
        for _ in range(STEPS_PER_TURN.get(job, 1)):
            next(losses)
        spent_ns = time.thread_time_ns() - began_ns - workers_ns
        workers_ns = workers_cpu_ns()
        spent_ns += workers_ns + WAITS_NS.get(job, 0)
        if side == "planted":
            began_ns = time.thread_time_ns()
            while time.thread_time_ns() - began_ns < PLANTED_SHARE * spent_ns:
                pass
            spent_ns += time.thread_time_ns() - began_ns
        driver.send(spent_ns)


def in_the_jobs_threads(
    job: str, turns: int, rounds: int = 1, age_s: float = 0
) -> list[dict[str, Added]]:
    """Fork a copy for each side, so that all have one layout in memory, and time every step."""
    import torch._dynamo  # noqa: F401  (Optimizers do, so once is quicker.)

    forking = multiprocessing.get_context("fork")
    pipes = {}
    with on_one_core(max), contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        for side in random.sample(SIDES, len(SIDES)):
            pipes[side], its_end = forking.Pipe()
            copy = forking.Process(target=take_turns, args=(job, side, folder, age_s, its_end))
            copy.start()
            its_end.close()
            stack.callback(kill, copy)
        for pipe in pipes.values():
            pipe.recv()
        order = list(pipes)
        results = [one_round(job, pipes, order, turns) for _ in range(rounds)]
        if not list(Path(folder, journal.FOLDER).glob(f"*{journal.SUFFIX}")):
            raise RuntimeError("the probe recorded nothing")
    return results


def one_round(
    job: str, pipes: dict[str, Connection], order: list[str], turns: int
) -> dict[str, Added]:
    times_ns = {side: [] for side in SIDES}
    for _ in range(turns):
        # A copy that went twice in a row would find its data still in the caches.
        order[1:-1] = random.sample(order[1:-1], len(order) - 2)
        for side in order:
            pipes[side].send(True)
            times_ns[side].append(pipes[side].recv())
    bare_ns = times_ns.pop("bare")
    return {side: added(job, bare_ns, its_ns) for side, its_ns in times_ns.items()}


def kill(copy: multiprocessing.Process) -> None:
    process = psutil.Process(copy.pid)
    send([process, *process.children()], signal.SIGKILL)
    copy.join()


def added(job: str, bare_ns: list[float], its_ns: list[float]) -> Added:
    differences_ns = [its - bare for bare, its in zip(bare_ns, its_ns, strict=True)]
    turn_ns, middle_ns = statistics.median(bare_ns), statistics.median_low(differences_ns)
    usual_ns = statistics.fmean(
        ns for ns in differences_ns if abs(ns - middle_ns) < ONE_OFF_SHARE * turn_ns
    )
    one_off_ns = sum(differences_ns) - usual_ns * len(differences_ns)
    step_us = turn_ns / 1000 / STEPS_PER_TURN.get(job, 1)
    return Added(step_us, 100 * usual_ns / turn_ns, one_off_ns / 1e6)


def is_hidden(pid: int, thread_id: int) -> bool:
    """The probe's threads block every signal, as does one of a loader worker's own."""
    status = Path(f"/proc/{pid}/task/{thread_id}/status").read_text()
    blocked_count = int(status.partition("SigBlk:")[2].split()[0], 16).bit_count()
    return blocked_count > 32 and overhead_job.THREAD_NAME not in status


def whyidles_cpu_ns(copy: Copy) -> dict[int, int]:
    times_ns = {}
    for process in copy.family():
        with contextlib.suppress(psutil.Error, OSError):
            is_the_jobs = process.cmdline()[1:2] == [str(JOB)]
            for thread in process.threads():
                if not is_the_jobs or is_hidden(process.pid, thread.id):
                    times_ns[thread.id] = cpu_ns(process.pid, thread.id)
    return times_ns


def beside_the_job_pct(job: str, from_s: float, to_s: float) -> float:
    """Return the share of a core that `whyidle run` takes between two times after step one."""
    with on_one_core(min), contextlib.ExitStack() as stack:
        copy = Copy([*commands(None)["whyidle"], job], stack)
        copy.answer()
        copy.go(2 * to_s)
        time.sleep(from_s)
        before_ns = whyidles_cpu_ns(copy)
        time.sleep(to_s - from_s)
        spent_ns = sum(ns - before_ns.get(id_, 0) for id_, ns in whyidles_cpu_ns(copy).items())
    return spent_ns / 1e7 / (to_s - from_s)
