"""Runs a job as a trial, in a scratch folder that takes whatever it writes."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from whyidle import probe
from whyidle.launch.command import job_name, own_python
from whyidle.launch.recording import Recording
from whyidle.probe.trial.overlay import Access, Overlay
from whyidle.probe.writer import FLUSH_PERIOD_S
from whyidle.tune.sandbox import caches, supervisor
from whyidle.tune.sandbox.guards import Guards, listening_ports
from whyidle.tune.sandbox.unguarded_processes import has_unguarded_python

POLL_PERIOD_S = 0.05
SHOWN_BYTES = 2000  # Of the end of a trial's output.

# Hugging Face then reads its cache at once, where it would retry for minutes.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_TRACKED_RUNS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")  # They name runs in the real store.

_UNGUARDED_PYTHON = (
    "it started a Python that cannot be guarded: keep PYTHONPATH's entries, as in "
    "PYTHONPATH=mine:$PYTHONPATH, and do not use -I, -E or -S"
)

# The JSON lines that a trial wrote to one file: its events, or its batches' fingerprints.
Records = list[dict[str, Any]]


class TrialFailedError(Exception):
    """A trial gave no measurement. `output` is the end of what the job printed."""

    def __init__(self, why: str, output: str = "") -> None:
        super().__init__(why)
        self.output = output


class CrashedError(TrialFailedError):
    """The job exited with an error."""

    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"it failed with exit status {status}", output)


class TooSlowError(TrialFailedError):
    """The trial's time ran out before the job had taken enough steps."""

    def __init__(self, output: str) -> None:
        super().__init__("it ran out of time", output)


@dataclass(frozen=True)
class Sandbox:
    """What the trials of one search may reach."""

    guards: Guards
    writable: list[str]  # The paths of --writable. Trials really write there.
    cache_folder: str  # It takes the trials' writes to caches.
    cache_variables: dict[str, str]
    on_refusal: Callable[[str], None]  # Called at once with each server that a trial is kept from.


@dataclass(frozen=True)
class TrialOutput:
    """What a trial left behind."""

    run_folder: Path
    events: Records
    batches: Records
    returncode: int | None  # None if it was stopped.
    output: str
    overlay: Overlay


@contextlib.contextmanager
def open_sandbox(
    guards: Guards, writable: list[str], on_refusal: Callable[[str], None]
) -> Iterator[Sandbox]:
    """Set up what the trials of one search share.

    A writable folder that is missing is made, and removed again if it stays empty.
    """
    missing = _missing_folders(writable)
    for folder in missing:
        with contextlib.suppress(OSError):
            folder.mkdir()
    try:
        with _scratch_folder() as cache_folder:
            cache_variables = caches.redirect_caches(cache_folder)
            yield Sandbox(guards, writable, cache_folder, cache_variables, on_refusal)
    finally:
        for folder in reversed(missing):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _missing_folders(paths: list[str]) -> list[Path]:
    """Return those of the paths and their parents that do not exist, parents first."""
    folders = {folder for path in map(Path, paths) for folder in (path, *path.parents)}
    return sorted(folder for folder in folders if not os.path.exists(folder))


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="whyidle-", ignore_cleanup_errors=True) as name:
        yield os.path.realpath(name)


@contextlib.contextmanager
def trial(
    command: list[str],
    plan: dict[str, Any],
    sandbox: Sandbox,
    may_go_on: Callable[[], bool],
) -> Iterator[TrialOutput]:
    """Run one trial, and yield what it left. Its run folder lasts until the block ends."""
    with _scratch_folder() as scratch:
        real_tmp = os.path.realpath(tempfile.gettempdir())
        trial_tmp = f"{scratch}/t"  # Short, since the length of a socket's path is limited.
        writable = [sandbox.cache_folder, *sandbox.writable]
        overlay_options: dict[str, Any] = {
            "root": f"{scratch}/files",
            "direct": [scratch, *writable],
            "aliases": {trial_tmp: real_tmp},
        }
        overlay = Overlay(**overlay_options)
        overlay.begin()
        os.symlink(overlay.locate(real_tmp, Access.MODIFY), trial_tmp)
        # The job starts in the overlay, so that a shell's relative paths lead there too.
        cwd = overlay.locate(os.curdir, Access.MODIFY)
        recording = Recording(Path(scratch, "run"), job_name(command))
        events_path = Path(scratch, "events")
        batches_path = Path(scratch, "batches")
        log_path = Path(scratch, "output")
        plan_path = Path(scratch, "plan")
        cache_root = caches.overlay_root(sandbox.cache_folder)
        plan = {
            "only_hooks": [],
            **plan,
            "overlay": overlay_options,
            "cache_overlay_root": cache_root,
            "events_path": str(events_path),
            "batches_path": str(batches_path),
            "tracker_store": f"{scratch}/tracked",
            "guards": asdict(sandbox.guards),
            "taken_ports": listening_ports() if sandbox.guards.is_offline else [],
        }
        environment = _environment(recording, sandbox)
        plan_path.write_text(json.dumps(plan))
        environment |= {probe.TRIAL_VARIABLE: str(plan_path), "TMPDIR": trial_tmp, "PWD": cwd}
        request = {
            "command": command,
            "cwd": cwd,
            "environment": environment,
            "log": str(log_path),
            "scratch": scratch,
            "caches": sandbox.cache_folder,
            "writable": writable,
            "guards": asdict(sandbox.guards),
        }
        returncode = _run_supervised(
            request, recording, events_path, sandbox.on_refusal, may_go_on, not plan["only_hooks"]
        )
        output = _tail(log_path).replace(overlay.root, "").replace(cache_root, "")
        events = _read_records(events_path)
        batches = _read_records(batches_path)
        yield TrialOutput(recording.folder, events, batches, returncode, output, overlay)


def _environment(recording: Recording, sandbox: Sandbox) -> dict[str, str]:
    inherited = recording.job_environment().items()
    environment = {name: value for name, value in inherited if name not in _TRACKED_RUNS}
    environment |= {**_TRACKERS_OFF, **sandbox.cache_variables, "PYTHONUNBUFFERED": "1"}
    if sandbox.guards.is_offline:
        environment |= _OFFLINE
    if sandbox.guards.has_own_network:
        environment |= _ON_LOOPBACK
    return environment


def _run_supervised(
    request: dict[str, Any],
    recording: Recording,
    events_path: Path,
    on_refusal: Callable[[str], None],
    may_go_on: Callable[[], bool],
    samples_the_machine: bool,
) -> int | None:
    """Have a supervisor run the trial. Return the job's exit status, or None if it was stopped."""
    returncode = None
    with subprocess.Popen(
        own_python(supervisor.__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Out of the reach of Ctrl+C.
    ) as process:
        assert process.stdin and process.stdout
        print(json.dumps(request), file=process.stdin, flush=True)
        if samples_the_machine:
            recording.sample(process.pid, request["command"])
        try:
            while True:
                event_names = _poll_events(events_path, on_refusal)
                if "stopped" in event_names or not may_go_on():
                    # Let the other ranks and the workers write their journals.
                    time.sleep(FLUSH_PERIOD_S + POLL_PERIOD_S)
                    break
                if "loop" not in event_names and has_unguarded_python(process.pid):
                    raise TrialFailedError(_UNGUARDED_PYTHON)
                if select.select([process.stdout], [], [], POLL_PERIOD_S)[0]:
                    returncode = int(process.stdout.readline() or 1)
                    break
        finally:
            with contextlib.suppress(BrokenPipeError):
                print("stop", file=process.stdin)
                process.stdin.close()
            process.wait()
            recording.finish(returncode or 0)
    _poll_events(events_path, on_refusal)
    return returncode


def _poll_events(path: Path, on_refusal: Callable[[str], None]) -> set[str]:
    """Pass on each server that was refused, and return the names of the events so far."""
    events = _read_records(path)
    for event in events:
        if event["event"] == "server":
            on_refusal(event["address"])
    return {event["event"] for event in events}


def _read_records(path: Path) -> Records:
    """Return the file's JSON lines, without a last one that is still being written."""
    if not path.exists():
        return []
    lines = path.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _tail(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - SHOWN_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""
