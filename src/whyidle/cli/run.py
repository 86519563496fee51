"""whyidle run"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from whyidle import journal
from whyidle.cli.messages import say, show
from whyidle.launch.command import job_command, job_name
from whyidle.launch.job import CannotStartError, run_job
from whyidle.launch.recording import Recording
from whyidle.launch.signals import Relay, exit_as

USAGE = """whyidle run [--out DIR] script.py [ARGS]
       whyidle run [--out DIR] -m module [ARGS]
       whyidle run [--out DIR] -- COMMAND [ARGS]"""


def main(words: list[str]) -> int:
    out, command = _parse(words)
    relay = Relay()
    with relay.catching():
        recording = _start_recording(out, job_name(command))
        try:
            returncode = run_job(command, recording, relay)
        except CannotStartError as error:
            say(str(error))
            return error.exit_code
        if recording:
            try:
                _report(recording.folder)
            except Exception as error:  # noqa: BLE001  (The exit status must stay the job's.)
                say(f"no report ({type(error).__name__}: {error}); recordings: {recording.folder}")
    return exit_as(returncode)


def _parse(words: list[str]) -> tuple[Path | None, list[str]]:
    parser = argparse.ArgumentParser(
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
    # Long options are ours. The job's words start at the first that is not one.
    own = 0
    while own < len(words) and words[own] != "--" and words[own].startswith(("--", "-h")):
        own += 2 if words[own] == "--out" else 1
    options, rest = parser.parse_args(words[:own]), words[own:]
    if rest in ([], ["--"]):
        parser.error("name a script, a module or a command to run")
    return options.out, job_command(rest)


def _start_recording(out: Path | None, name: str) -> Recording | None:
    try:
        recording = Recording(out, name)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        where = out or error.filename or "the run folder"
        say(f"cannot write to {where} ({reason}); running the job unrecorded")
        return None
    if out and recording.folder != out:
        say(f"{out} already holds a run; recording to {recording.folder}")
    return recording


def _report(folder: Path) -> None:
    from whyidle import reports  # Only now, so that NumPy does not delay the job's start.
    from whyidle.render.style import Style, printable
    from whyidle.render.text import render_text

    if not (folder / journal.FOLDER).is_dir():
        say(f"no report: {folder} was emptied while the job ran; give --out a folder of its own")
        return
    report = reports.report_on(folder)
    try:
        reports.save(report, folder)
        saved = f"Saved in {printable(str(folder))}\n"
    except OSError as error:
        saved = f"Not saved in {printable(str(folder))}: {error.strerror}\n"
    show("\n" + render_text(report, Style.of(sys.stderr)) + saved)
