"""Measure what whyidle, and TraceML, cost a job."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

import overhead_parts as parts
import overhead_turns as turns
from overhead_job import JOBS

from whyidle.analysis.confidence import t_975

TINY, START_AND_EXIT = "tiny model", "start and exit"
MOST_PCT, MOST_OF_THE_PEERS, MOST_START_AND_EXIT_S = 1, 0.2, 1
FIRST_S = 5
LATER_WINDOW_S = (60, 70)
AGE_S = 75  # The copies take turns only once the other core's run has ended.
LATER_ROUNDS = 6

Rounds = list[dict[str, parts.Added]]

# With these, how often glibc gives memory back is no longer luck, which moves a job by up to 20%.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def with_interval(values: list[float], form: str) -> str:
    mean = statistics.fmean(values)
    margin = t_975(len(values) - 1) * statistics.stdev(values) / len(values) ** 0.5
    return f"{mean:{form}} ({mean - margin:{form}} to {mean + margin:{form}})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def at_first(job: str, options: argparse.Namespace) -> tuple[Rounds, float]:
    rounds = []
    end_s = time.monotonic() + options.seconds
    while len(rounds) < 2 or time.monotonic() < end_s:
        rounds += parts.in_the_jobs_threads(job, options.steps)
    return rounds, parts.beside_the_job_pct(job, 0, FIRST_S)


def after_a_minute(job: str, options: argparse.Namespace) -> tuple[Rounds, float]:
    """The two parts wait out their minute at once, each on its own core."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        beside = pool.apply_async(parts.beside_the_job_pct, (job, *LATER_WINDOW_S))
        rounds = parts.in_the_jobs_threads(job, options.steps, LATER_ROUNDS, AGE_S)
        return rounds, beside.get()


def by_parts(jobs: list[str], options: argparse.Namespace) -> list[str]:
    """Print each job's cost in percent beside the two controls, and return those that miss."""
    misses = []
    controls = ("Bare against bare", "Planted 1%")
    row("Job", "When", "Step, µs", *controls, "In the job's threads", "Beside it", "One-off, ms")
    for when, measure in (("at first", at_first), ("after a minute", after_a_minute)):
        for job in jobs:
            rounds, beside_pct = measure(job, options)
            pct = {side: [each[side].pct for each in rounds] for side in rounds[0]}
            row(
                job,
                when,
                f"{statistics.fmean(each['whyidle'].step_us for each in rounds):,.0f}",
                *(
                    with_interval(pct[side], "+.1f")
                    for side in ("bare again", "planted", "whyidle")
                ),
                f"{beside_pct:.1f}",
                with_interval([each["whyidle"].one_off_ms for each in rounds], ".0f"),
            )
            if job != TINY and statistics.fmean(pct["whyidle"]) + beside_pct >= MOST_PCT:
                misses.append(f"{job}, {when}")
    return misses


def in_turns(sides: dict[str, list[object]], jobs: list[str], starts: int, count: int) -> list[str]:
    """Print what each tool adds to each job's wall time, and return the jobs that miss."""
    misses, tools = [], list(sides)[1:]
    row("Job", "Bare step, µs", *(f"{tool}, µs | {tool}, %" for tool in tools))
    for job in jobs:
        costs = [turns.one_start(sides, job, count) for _ in range(starts)]
        us = {name: [each[name] for each in costs] for name in sides}
        pct = {tool: [100 * each[tool] / each["bare"] for each in costs] for tool in tools}
        cells = (
            f"{with_interval(us[t], '+,.0f')} | {with_interval(pct[t], '+.1f')}" for t in tools
        )
        row(job, f"{statistics.fmean(us['bare']):,.0f}", *cells)
        if job != TINY:
            misses += [job] * (statistics.fmean(pct["whyidle"]) >= MOST_PCT)
        elif "TraceML" in us:
            shares_pct = share_of_the_peers_pct(us["whyidle"], us["TraceML"])
            print(f"whyidle's cost, in % of TraceML's: {with_interval(shares_pct, '.0f')}")
            misses += [job] * (statistics.fmean(shares_pct) > 100 * MOST_OF_THE_PEERS)
    return misses


def share_of_the_peers_pct(ours: list[float], theirs: list[float]) -> list[float]:
    """Return values with the mean and the spread of the ratio of the means: the delta method."""
    ratio, their_mean = sum(ours) / sum(theirs), statistics.fmean(theirs)
    pairs = zip(ours, theirs, strict=True)
    return [100 * (ratio + (our - ratio * their) / their_mean) for our, their in pairs]


def start_and_exit(sides: dict[str, list[object]], runs: int) -> list[str]:
    added_s = turns.start_and_exit_s(sides, runs)
    print("Start and exit, s:", *(f"{t} {with_interval(s, '+.2f')};" for t, s in added_s.items()))
    return [START_AND_EXIT] * (statistics.fmean(added_s["whyidle"]) >= MOST_START_AND_EXIT_S)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, help="the bin folder of an environment with TraceML")
    parser.add_argument("--only", nargs="+", default=[""], help="the jobs whose names hold these")
    parser.add_argument(
        "--method",
        choices=("parts", "turns"),
        help="by default, turns for the tiny job, and parts for the rest. A GPU needs turns.",
    )
    parser.add_argument("--seconds", type=float, default=40, help="parts: for each job, at first")
    parser.add_argument("--steps", type=int, default=40, help="parts: of each copy in a round")
    parser.add_argument("--pairs", type=int, default=8, help="turns: fresh starts of each job")
    parser.add_argument("--turns", type=int, default=10, help="turns: in each start")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if not STEADY_MALLOC.items() <= os.environ.items():  # glibc reads them as a process starts.
        os.execve(sys.executable, sys.orig_argv, os.environ | STEADY_MALLOC)
    sides, misses = turns.commands(options.peers and options.peers.absolute()), []
    chosen = [name for name in (*JOBS, START_AND_EXIT) if any(w in name for w in options.only)]
    jobs = [name for name in chosen if name in JOBS]
    busy, timed = [job for job in jobs if job != TINY], [job for job in jobs if job == TINY]
    if options.method == "parts":
        busy, timed = jobs, []
    elif options.method == "turns":
        busy, timed = [], jobs
    if timed:
        misses += in_turns(sides, timed, max(options.pairs, 2), options.turns)
    if START_AND_EXIT in chosen:
        misses += start_and_exit(sides, max(options.pairs // 2, 2))
    if busy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CPU time says little of a job on a GPU.
        misses += by_parts(busy, options)
    if misses:
        print("Missed the target:", "; ".join(misses))
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
