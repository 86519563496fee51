"""whyidle tune"""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from whyidle.cli.arguments import own_and_the_jobs, time_span
from whyidle.cli.output import Parser, say, show, write
from whyidle.errors import WhyidleError
from whyidle.escaping import printable
from whyidle.launch.command import job_command
from whyidle.render.data import render_json
from whyidle.render.style import Style, paragraph
from whyidle.render.tuning import render_tuning
from whyidle.tune.sandbox import landlock
from whyidle.tune.sandbox.guards import Guards, why_not
from whyidle.tune.sandbox.scratch import CrashedError, FailedError, TooSlowError, bounds_of
from whyidle.tune.search import tune
from whyidle.tune.trial import Job
from whyidle.tune.trial_log import Progress, TrialLog
from whyidle.units import duration

USAGE = """whyidle tune [OPTIONS] script.py [ARGS]
       whyidle tune [OPTIONS] -- COMMAND [ARGS]"""

# They hand the job to a daemon or another machine, where nothing could guard or stop it.
ELSEWHERE = (
    *("docker", "podman", "nerdctl", "kubectl", "ssh", "sbatch", "srun", "qsub", "bsub"),
    *("ray", "sky", "modal", "sudo", "systemd-run", "tmux", "screen"),
)
SHOWN_LINES = 8
_CLEAR_THE_LINE = "\r\x1b[K"


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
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
        "--network",
        action="store_true",
        help="let trials reach servers, as for their data; each repeats the job's uploads too",
    )
    locks = parser.add_mutually_exclusive_group()
    locks.add_argument(
        "--partial-lock",
        action="store_true",
        help="go on with the kernel's guards that this machine has, as in most containers",
    )
    locks.add_argument(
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
        raise WhyidleError(
            f"trials started by {program} could not be guarded or stopped; put it before whyidle"
        )
    if not shutil.which(command[0]):
        raise WhyidleError(f"{command[0]}: command not found")
    named = [os.path.realpath(path) for path in options.writable]
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    refusals = _Refusals()
    try:
        guards = _guards(options)
        show("\n".join(paragraph("whyidle: ", _notice(guards, named))) + "\n")
        with bounds_of(guards, named, refusals.tell) as bounds, _showing_trials() as progress:
            series = TrialLog(Job(command, bounds), options.budget, progress)
            tuning = tune(series, options.numerics)
    except FailedError as error:
        lines = error.output.strip().splitlines()[-SHOWN_LINES:]
        show("".join(f"  | {printable(line)}\n" for line in lines))
        raise WhyidleError(_explain(error, guards, refusals.first)) from None
    except OSError as error:
        raise WhyidleError(f"cannot set a trial up: {error.filename}: {error.strerror}") from None
    except KeyboardInterrupt:
        say("stopped; no trial is left running")
        return 128 + signal.SIGINT
    if refusals.first:
        tuning["warnings"].append(
            f"The trials were kept from {refusals.first}. If the job's data or speed depends on "
            "that, tune again with --network."
        )
    write(render_json(tuning) if options.json else render_tuning(tuning, Style.of(sys.stdout)))
    return 0


class _Refusals:
    """Says at once that a trial was kept from a server, since the job may retry for ever."""

    def __init__(self) -> None:
        self.first: str | None = None

    def tell(self, address: str) -> None:
        if self.first is None:
            self.first = address
            show(_CLEAR_THE_LINE if sys.stderr and sys.stderr.isatty() else "")
            say(f"the trial was kept from {address}; --network allows that")


def _guards(options: argparse.Namespace) -> Guards:
    """Return the guards that trials get. Raise WhyidleError if they are too few."""
    with tempfile.TemporaryDirectory(prefix="whyidle-") as name:
        scratch = os.path.realpath(name)
        no_mounts = why_not(Guards(has_read_only_mounts=True), scratch)
        no_network = None if options.network else why_not(Guards(has_own_network=True), scratch)
    has_landlock = landlock.is_available()
    why = no_mounts or no_network
    has_opted_out = options.no_lock or (options.partial_lock and (has_landlock or not no_mounts))
    if why and not has_opted_out:
        way = "--partial-lock guards files' contents" if has_landlock else "--no-lock guards less"
        raise WhyidleError(
            f"cannot guard a trial here, since the kernel gives it no namespaces ({why}); "
            f"allow those, or opt out: {way}, and only Python's own network calls"
        )
    return Guards(
        has_read_only_mounts=not (no_mounts or options.no_lock),
        has_landlock=has_landlock and not options.no_lock,
        has_own_network=not (no_network or options.network),
        is_offline=not options.network,
    )


def _notice(guards: Guards, named: list[str]) -> str:
    unguarded = list(named)
    if not guards.has_read_only_mounts and guards.has_landlock:
        unguarded.append("/dev/shm, and files' modes and times, from native code or other programs")
    elif not guards.has_read_only_mounts:
        unguarded.append("files that native code or other programs write")
    if not guards.is_offline:
        unguarded.append("the network (uploads, databases)")
    elif not guards.has_own_network:
        unguarded.append("the network, from native code or other programs")
    text = "The job is run many times, briefly. What it writes goes to a scratch folder"
    text += ", and it reaches no server." if guards.is_offline else "."
    return f"{text} Not guarded: {'; '.join(unguarded)}." if unguarded else text


def _explain(error: FailedError, guards: Guards, refused_server: str | None) -> str:
    output, hints = error.output.lower(), []
    is_locked = guards.has_read_only_mounts or guards.has_landlock
    if is_locked and any(sign in output for sign in ("denied", "read-only", "busy")):
        hints.append(
            "A write may have been refused: make any output folder first, or see --writable"
        )
    elif "no such file" in output:
        hints.append("If native code cannot find what the job wrote, see --writable")
    elif isinstance(error, TooSlowError):
        hints.append("Give a larger --budget")
    if guards.is_offline and (refused_server or isinstance(error, CrashedError)):
        hints.append("If it needs the network, --network allows that, uploads included")
    return ". ".join([f"cannot tune the job, since as a trial {error}", *hints])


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
        show(_CLEAR_THE_LINE if is_a_terminal else "")
