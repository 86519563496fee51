"""whyidle run"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

from whyidle import journal
from whyidle.cli.arguments import add_price, own_and_the_jobs, positive
from whyidle.cli.hangs import announcing_hangs
from whyidle.cli.output import Parser, say, show
from whyidle.escaping import printable
from whyidle.journal import marks
from whyidle.launch.command import job_command, job_name, torchrun_command
from whyidle.launch.job import run_job
from whyidle.launch.recording import Recording
from whyidle.launch.run_folder import job_key
from whyidle.launch.signals import Relay, exit_as

USAGE = """whyidle run [OPTIONS] script.py [ARGS]
       whyidle run [OPTIONS] -m module [ARGS]
       whyidle run [OPTIONS] -- COMMAND [ARGS]"""

PROFILE_AFTER_STEPS = 20

TORCHRUN_OPTIONS = {
    "nproc_per_node": ("N", "start N ranks on this node"),
    "nnodes": ("N", "the number of nodes"),
    "node_rank": ("N", "this node's number, from 0"),
    "master_addr": ("HOST", "the address of node 0"),
    "master_port": ("PORT", "a free port there"),
}


def main(words: list[str]) -> int:
    options, command = _parse(words)
    relay = Relay()
    recording = _start_recording(options, command)
    with announcing_hangs(recording.folder) if recording else contextlib.nullcontext():
        returncode = run_job(command, recording, relay, _profile_after(options))
    if recording:
        try:
            _report(recording, options.price_per_hour)
        except Exception as error:  # noqa: BLE001  (The exit status must stay the job's.)
            say(f"no report ({type(error).__name__}: {error}); recordings: {recording.folder}")
    return exit_as(returncode)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="whyidle run",
        usage=USAGE,
        description="Run a job unedited, record it and print the verdict. Exits as the job did.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the run folder (default: a new one in whyidle-runs)",
    )
    parser.add_argument(
        "--hang-after",
        type=_seconds,
        default=marks.HANG_AFTER_S,
        metavar="SECONDS",
        help="how long ranks may wait for a stuck one before it is a hang (default: %(default).0f)",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="also record a few steps with torch.profiler; later steps are not timed",
    )
    parser.add_argument(
        "--profile-after",
        type=positive,
        metavar="STEPS",
        help=f"the same, after so many steps (default: {PROFILE_AFTER_STEPS})",
    )
    add_price(parser)
    group = parser.add_argument_group("to start the job with torchrun")
    for name, (value, meaning) in TORCHRUN_OPTIONS.items():
        spellings = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        group.add_argument(*spellings, metavar=value, help=meaning)
    return parser


def _profile_after(options: argparse.Namespace) -> int:
    return int(options.profile_after or PROFILE_AFTER_STEPS * options.profile)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 1 or more")


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    options, rest = own_and_the_jobs(_parser(), words)
    ranks = {name: value for name in TORCHRUN_OPTIONS if (value := getattr(options, name))}
    return options, torchrun_command(ranks, rest) if ranks else job_command(rest)


def _start_recording(options: argparse.Namespace, command: list[str]) -> Recording | None:
    out = options.out
    try:
        recording = Recording(
            out, job_name(command), job_key(command, bool(out)), options.hang_after
        )
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        where = out or error.filename or "the run folder"
        say(f"cannot write to {where} ({reason}); running the job unrecorded")
        return None
    if out and recording.folder != out:
        say(f"{out} already holds a run, or files named like one; recording to {recording.folder}")
    return recording


def _report(recording: Recording, price_per_hour: float | None) -> None:
    folder = recording.folder
    if recording.trouble:
        why = f"cannot write to {folder} ({recording.trouble})"
        say(f"no report: {why}; `whyidle report` reads what came before")
        return
    if not (folder / journal.FOLDER).is_dir():
        say(f"no report: {folder} was emptied while the job ran; give --out a folder of its own")
        return
    if not recording.should_report():
        say(f"another node or task of this job writes the report to {folder}")
        return

    # Only now, so that NumPy does not delay the job's start.
    from whyidle.pipeline import diagnose_paths
    from whyidle.render.style import Style
    from whyidle.render.text import render_text
    from whyidle.report.cost import priced
    from whyidle.save_report import save

    diagnosis = diagnose_paths(folder)
    report = priced(diagnosis.report, price_per_hour)
    if recording.is_superseded(report["status"]):
        return
    try:
        saved = save(report, diagnosis.charts(), folder)
    except OSError as error:
        saved = f"Not saved in {folder}: {error.strerror}"
    show(f"\n{render_text(report, Style.of(sys.stderr))}{printable(saved)}\n")
