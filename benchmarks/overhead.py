"""Measure what whyidle, and TraceML, cost a job. Uses a GPU if it can.

A shared machine's speed drifts by far more than 1%. So a copy of the job is started under each
tool, and the copies take turns of 0.2 s, while the others and their tools are stopped.
"""

import argparse
import contextlib
import io
import os
import select
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from overhead_job import JOBS

from whyidle.analysis.confidence import t_975

JOB = Path(__file__).with_name("overhead_job.py")
BURST_S = 0.2
SETTLED_AFTER_S = 60  # Until then whyidle samples more often, so that short jobs get a verdict.
MOST_PCT, MOST_OF_THE_PEERS, MOST_START_AND_EXIT_S = 1, 0.2, 1

# With these, how often glibc gives memory back is no longer luck, which moves a job by up to 20%.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}

Costs = dict[str, float]  # The bare step in µs, and the median that each tool adds to it.


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def commands(peers: Path | None) -> dict[str, list[object]]:
    python = peers / "python" if peers else sys.executable
    whyidle = [sys.executable, "-m", "whyidle", "run", "--", python, JOB]
    sides = {"bare": [python, JOB], "whyidle": whyidle}
    ports = ["--master-port", free_port, "--aggregator-port", free_port]  # Several run at once.
    traceml = ["env", "WITH_TRACEML=1", "DO_NOT_TRACK=1", f"{peers}/traceml", "run", *ports]
    traceml += [JOB, "--args"]
    return {**sides, "TraceML": traceml} if peers else sides


def launch(command: list[object], folder: str) -> subprocess.Popen:
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    words = [str(word() if callable(word) else word) for word in command]
    return subprocess.Popen(words, cwd=folder, env=os.environ | STEADY_MALLOC, **quiet)


def pipe(path: str) -> io.FileIO:
    """Open at both ends, so that nothing waits for a job that never started."""
    os.mkfifo(path)
    return io.FileIO(path, "r+")


class Copy:
    def __init__(self, command: list[object], stack: contextlib.ExitStack) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._go, self._done = (stack.enter_context(pipe(f"{folder}/{n}")) for n in ("go", "done"))
        self._launched = stack.enter_context(launch(command, folder))
        self._process = psutil.Process(self._launched.pid)
        self._family = [self._process]

    def end(self) -> None:
        self._signal(signal.SIGCONT)
        self._go.write(b"0\n")

    def _signal(self, number: int) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def step_us(self, burst_s: float) -> float:
        self._signal(signal.SIGCONT)
        self._go.write(b"%f\n" % burst_s)
        while not select.select([self._done], [], [], 1)[0]:
            if self._launched.poll() is not None:
                sys.exit(f"ended early: {' '.join(self._launched.args)}")
        step_us = float(self._done.readline())
        self._family = [self._process, *self._process.children(recursive=True)]
        self._signal(signal.SIGSTOP)
        return step_us


def in_turns(names: list[str], count: int) -> Iterator[str]:
    for turn in range(count):
        yield from names[:: -1 if turn % 2 else 1]


def one_round(sides: dict[str, list[object]], jobs: list[str], turns: int) -> Iterator[Costs]:
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as ending:
        copies, ready_s = {}, {}
        for job in jobs:
            copies[job] = {name: Copy([*command, job], stack) for name, command in sides.items()}
            for copy in copies[job].values():
                ending.callback(copy.end)
            for copy in copies[job].values():
                copy.step_us(1)
            ready_s[job] = time.monotonic() + SETTLED_AFTER_S
        for job in jobs:
            time.sleep(max(ready_s[job] - time.monotonic(), 0))
            costs = costs_of(copies[job], turns)
            print(f"{job}:", *(f"{name} {us:,.0f};" for name, us in costs.items()), file=sys.stderr)
            yield costs


def costs_of(copies: dict[str, Copy], turns: int) -> Costs:
    steps_us: dict[str, list[float]] = {name: [] for name in copies}
    for name in in_turns(list(copies), turns):
        steps_us[name].append(copies[name].step_us(BURST_S))
    bare_us = steps_us.pop("bare")
    added_us = {
        name: statistics.median(after - before for before, after in zip(bare_us, its, strict=True))
        for name, its in steps_us.items()
    }
    return {"bare": statistics.median(bare_us), **added_us}


def start_and_exit_s(sides: dict[str, list[object]], runs: int) -> dict[str, list[float]]:
    times_s: dict[str, list[float]] = {name: [] for name in sides}
    for name in in_turns(list(sides), runs):
        with tempfile.TemporaryDirectory() as folder:
            began_s = time.perf_counter()
            if launch([*sides[name], "short"], folder).wait():
                sys.exit(f"the short job failed under {name}")
            times_s[name].append(time.perf_counter() - began_s)
    bare_s = times_s.pop("bare")
    return {n: [b - a for a, b in zip(bare_s, its, strict=True)] for n, its in times_s.items()}


def with_interval(values: list[float], form: str) -> str:
    mean = statistics.fmean(values)
    margin = t_975(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean:{form}} ({mean - margin:{form}} to {mean + margin:{form}})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the bin folder of an environment with TraceML")
    parser.add_argument("--pairs", type=int, default=6, help="fresh starts of each job")
    parser.add_argument("--turns", type=int, default=30, help="in each start")
    parser.add_argument("--only", help="the jobs whose names hold this")
    options = parser.parse_args()
    sides, misses = commands(options.peers and options.peers.absolute()), []
    tools = list(sides)[1:]
    print("| Job | Bare step, µs |", *(f"{tool}, µs | {tool}, % |" for tool in tools))
    jobs = [job for job in JOBS if (options.only or "") in job]
    measured = [list(one_round(sides, jobs, options.turns)) for _ in range(max(options.pairs, 2))]
    for job, *rounds in zip(jobs, *measured, strict=True):
        us = {name: [each[name] for each in rounds] for name in sides}
        pct = {tool: [100 * each[tool] / each["bare"] for each in rounds] for tool in tools}
        cells = (
            f"{with_interval(us[t], '+,.0f')} | {with_interval(pct[t], '+.1f')} |" for t in tools
        )
        print(f"| {job} | {statistics.fmean(us['bare']):,.0f} |", *cells, flush=True)
        if job != "tiny model":
            misses += [job] * (statistics.fmean(pct["whyidle"]) >= MOST_PCT)
        elif "TraceML" in us:
            misses += [job] * (sum(us["whyidle"]) > MOST_OF_THE_PEERS * sum(us["TraceML"]))
    if (options.only or "") in "start and exit":
        added_s = start_and_exit_s(sides, 2 * max(options.pairs, 2))
        print("Start and exit, s:", *(f"{t} {with_interval(added_s[t], '+.2f')};" for t in tools))
        misses += ["start and exit"] * (
            statistics.fmean(added_s["whyidle"]) >= MOST_START_AND_EXIT_S
        )
    if misses:
        print("Missed the target:", "; ".join(misses))
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
