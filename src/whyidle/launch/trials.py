"""Runs a job as a trial, in a scratch folder that takes whatever it writes."""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from whyidle import probe
from whyidle.launch.command import job_environment, job_name
from whyidle.launch.escapes import unguarded_python_under
from whyidle.launch.recording import Recording
from whyidle.probe.output import FLUSH_PERIOD_S
from whyidle.probe.trial.shadow import Access, Shadow

LOOK_EVERY_S = 0.05
# The system's own, which drivers and shared memory need.
_SYSTEM = ("/dev", "/proc", "/sys")
SHOWN_BYTES = 2000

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

Facts = list[dict[str, Any]]


_ESCAPED = (
    "it started a Python that cannot be guarded: keep PYTHONPATH's entries, as in "
    "PYTHONPATH=mine:$PYTHONPATH, and do not use -I, -E or -S"
)


class FailedError(Exception):
    def __init__(self, why: str, output: str = "") -> None:
        super().__init__(why)
        self.output = output


class CrashedError(FailedError):
    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"it failed with exit status {status}", output)


class TooSlowError(FailedError):
    def __init__(self, output: str) -> None:
        super().__init__("it ran out of time", output)


@dataclass(frozen=True)
class Bounds:
    """What trials may write to."""

    direct: list[str]  # Really written to: caches, and what the user named.
    is_locked: bool  # The kernel refuses all other writes.


@dataclass(frozen=True)
class Ended:
    folder: Path  # Of its recordings.
    facts: Facts
    returncode: int | None  # None if it was stopped.
    output: str
    shadow: Shadow


@contextlib.contextmanager
def direct_paths(named: list[str]) -> Iterator[list[str]]:
    """Those, and the caches of downloads and compiled code, which native code reads by path."""
    home, setting = Path.home(), os.environ.get
    cache = Path(setting("XDG_CACHE_HOME") or home / ".cache")
    hugging_face = Path(setting("HF_HOME") or cache / "huggingface")
    user = "root"
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    paths = [
        setting("HF_HUB_CACHE") or hugging_face / "hub",
        setting("HF_DATASETS_CACHE") or hugging_face / "datasets",
        setting("HF_MODULES_CACHE") or hugging_face / "modules",
        setting("HF_XET_CACHE") or hugging_face / "xet",
        Path(setting("TORCH_HOME") or cache / "torch") / "hub",
        setting("TORCH_EXTENSIONS_DIR") or cache / "torch_extensions",
        setting("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        setting("TRITON_CACHE_DIR") or home / ".triton",
        setting("CUDA_CACHE_PATH") or home / ".nv",
    ]
    # One that holds the working directory or the home folder is no mere cache.
    found = [Path(path).resolve() for path in paths]
    found = [p for p in found if not any(its.is_relative_to(p) for its in (Path.cwd(), home))]
    found += map(Path, named)
    made = sorted({p for path in found for p in (path, *path.parents) if not os.path.exists(p)})
    for path in made:
        with contextlib.suppress(OSError):
            path.mkdir()
    try:
        yield list(map(str, found))
    finally:
        for path in reversed(made):
            with contextlib.suppress(OSError):
                path.rmdir()


@contextlib.contextmanager
def trial(
    command: list[str],
    plan: dict[str, Any],
    bounds: Bounds,
    may_go_on: Callable[[], bool],
) -> Iterator[Ended]:
    """The recordings last until the block ends."""
    with tempfile.TemporaryDirectory(prefix="whyidle-", ignore_cleanup_errors=True) as name:
        scratch, temporary = os.path.realpath(name), os.path.realpath(tempfile.gettempdir())
        direct = [scratch, *bounds.direct]
        view: dict[str, Any] = {"root": f"{scratch}/files", "direct": direct}
        view["aliases"] = {f"{scratch}/t": temporary}  # Short, for the sake of sockets.
        shadow = Shadow(**view)
        shadow.begin()
        os.symlink(shadow.locate(temporary, Access.MODIFY), f"{scratch}/t")
        # There, a shell's relative paths lead to the trial's files too.
        cwd = shadow.locate(os.curdir, Access.MODIFY)
        recording = Recording(Path(scratch, "run"), job_name(command))
        facts, log = Path(scratch, "facts"), Path(scratch, "output")
        plan = {**plan, "shadow": view, "facts": str(facts), "tracker_store": f"{scratch}/tracked"}
        environment = job_environment(recording.folder, recording.hang_after_s, 0)
        environment |= {probe.TRIAL_VARIABLE: json.dumps(plan), "TMPDIR": f"{scratch}/t"}
        environment = {
            n: x for n, x in environment.items() if n not in _TRACKED_RUNS
        } | _TRACKERS_OFF
        orders = {
            "command": command,
            "cwd": cwd,
            "environment": {**environment, "PWD": cwd, "PYTHONUNBUFFERED": "1"},
            "log": str(log),
            "scratch": scratch,
            "writable": [*direct, *_SYSTEM] if bounds.is_locked else None,
        }
        returncode = _keep(orders, recording, facts, may_go_on)
        output = _tail(log).replace(shadow.root, "")
        yield Ended(recording.folder, _facts_in(facts), returncode, output, shadow)


def _keep(
    orders: dict[str, Any],
    recording: Recording,
    facts: Path,
    may_go_on: Callable[[], bool],
) -> int | None:
    returncode = None
    with subprocess.Popen(
        [sys.executable, "-m", "whyidle.launch.keeper"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Out of the reach of Ctrl+C.
    ) as keeper:
        assert keeper.stdin and keeper.stdout
        print(json.dumps(orders), file=keeper.stdin, flush=True)
        recording.sample(keeper.pid, orders["command"])
        try:
            while "stopped" not in (told := _told(facts)) and may_go_on():
                if "loop" not in told and unguarded_python_under(keeper.pid):
                    raise FailedError(_ESCAPED)
                if select.select([keeper.stdout], [], [], LOOK_EVERY_S)[0]:
                    returncode = int(keeper.stdout.readline() or 1)
                    break
            else:
                time.sleep(FLUSH_PERIOD_S + LOOK_EVERY_S)  # For other ranks, and workers.
        finally:
            with contextlib.suppress(BrokenPipeError):
                print("stop", file=keeper.stdin)
                keeper.stdin.close()
            keeper.wait()
            recording.finish(returncode or 0)
    return returncode


def _facts_in(file: Path) -> Facts:
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _told(file: Path) -> set[str]:
    return {fact["fact"] for fact in _facts_in(file)}


def _tail(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - SHOWN_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""
