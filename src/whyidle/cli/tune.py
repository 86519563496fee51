"""whyidle tune"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from whyidle.cli.arguments import own_and_the_jobs, time_span
from whyidle.cli.messages import say, show, write
from whyidle.launch import landlock
from whyidle.launch.command import job_command
from whyidle.launch.trials import Bounds, FailedError, TooSlowError, direct_paths
from whyidle.render.data import render_json
from whyidle.render.style import Style, paragraph, printable
from whyidle.render.tuning import render_tuning
from whyidle.tune.measure import Job
from whyidle.tune.search import tune
from whyidle.tune.series import Progress, Series
from whyidle.units import duration

USAGE = """whyidle tune [OPTIONS] script.py [ARGS]
       whyidle tune [OPTIONS] -- COMMAND [ARGS]"""

# They hand the job to a daemon or another machine, where nothing could guard or stop it.
ELSEWHERE = (
    *("docker", "podman", "nerdctl", "kubectl", "ssh", "sbatch", "srun", "qsub", "bsub"),
    *("ray", "sky", "modal", "sudo", "systemd-run", "tmux", "screen"),
)
SHOWN_LINES = 8


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="whyidle tune",
        usage=USAGE,
        description="Try fixes in short trials of the unedited job, and prove those that work.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--budget",
        type=time_span,
        metavar="TIME",
        help="such as 90s or 20m (default: under 3m, or as long as 12 trials if they are slow)",
    )
    parser.add_argument(
        "--numerics",
        action="store_true",
        help="also try bf16 autocast, TF32, cudnn.benchmark and torch.compile",
    )
    parser.add_argument(
        "--writable",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="let trials really write here, as to a data cache; may be repeated",
    )
    parser.add_argument(
        "--no-lock",
        action="store_true",
        help="do not have the kernel refuse the writes of native code and other programs",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(words: list[str]) -> int:
    options, rest = own_and_the_jobs(_parser(), words)
    command = job_command(rest)
    if (program := os.path.basename(command[0])) in ELSEWHERE:
        say(f"trials started by {program} could not be guarded or stopped; put it before whyidle")
        return 2
    if not shutil.which(command[0]):
        say(printable(f"{command[0]}: command not found"))
        return 2
    named = [os.path.realpath(path) for path in options.writable]
    is_locked = landlock.is_available() and not options.no_lock
    show("\n".join(paragraph("whyidle: ", _notice(is_locked, named))) + "\n")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with direct_paths(named) as direct, _showing_trials() as progress:
            job = Job(command, Bounds(direct, is_locked))
            tuning = tune(Series(job, options.budget, progress), options.numerics)
    except FailedError as error:
        _explain(error, is_locked)
        return 2
    except OSError as error:
        say(printable(f"cannot set a trial up: {error.filename}: {error.strerror}"))
        return 2
    except KeyboardInterrupt:
        say("stopped; no trial is left running")
        return 128 + signal.SIGINT
    write(render_json(tuning) if options.json else render_tuning(tuning, Style.of(sys.stdout)))
    return 0


def _notice(is_locked: bool, named: list[str]) -> str:
    unguarded = [
        "the network (uploads, databases)",
        "caches of downloads and compiled code",
        *named,
    ]
    if not is_locked:
        unguarded.insert(0, "files that native code or other programs write")
    return (
        "The job is run many times, briefly. What it writes through Python, torch.save or "
        f"safetensors goes to a scratch folder{', other writes are refused' * is_locked}, and "
        f"experiment trackers are off. Not guarded: {'; '.join(unguarded)}."
    )


def _explain(error: FailedError, is_locked: bool) -> None:
    lines = error.output.strip().splitlines()[-SHOWN_LINES:]
    show("".join(f"  | {printable(line)}\n" for line in lines))
    hint = ""
    if is_locked and any(sign in error.output.lower() for sign in ("denied", "read-only")):
        hint = ". A write may have been refused: see --writable and --no-lock"
    elif "no such file" in error.output.lower():
        hint = ". If native code cannot find what the job wrote, see --writable"
    elif isinstance(error, TooSlowError):
        hint = ". Give a larger --budget"
    say(printable(f"cannot tune the job, since as a trial {error}{hint}"))


@contextlib.contextmanager
def _showing_trials() -> Iterator[Progress]:
    is_a_terminal, shown = bool(sys.stderr and sys.stderr.isatty()), ""

    def progress(what: str, spent_s: float, budget_s: float) -> None:
        nonlocal shown
        clock = duration(int(spent_s)).replace(".0", "")
        clock += f" of {duration(budget_s).replace('.0', '')}" if budget_s < math.inf else ""
        line = f"whyidle: [{clock}] {what}"
        if is_a_terminal and line != shown:
            shown = line
            show(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K")
        elif not is_a_terminal and what != shown:
            shown = what
            show(line + "\n")

    try:
        yield progress
    finally:
        show("\r\x1b[K" if is_a_terminal else "")
