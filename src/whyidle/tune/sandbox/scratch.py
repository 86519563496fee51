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
from whyidle.tune.sandbox.unguarded_processes import unguarded_python_under

LOOK_EVERY_S = 0.05
SHOWN_BYTES = 2000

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
    """What the trials of one search may reach."""

    guards: Guards
    writable: list[str]  # What the user named. Trials really write there.
    caches: str  # The folder that takes their writes to caches.
    cache_variables: dict[str, str]
    on_refusal: Callable[[str], None]  # Told, at once, of each server that a trial is kept from.


@dataclass(frozen=True)
class Ended:
    folder: Path  # Of its recordings.
    facts: Facts
    batches: Facts
    returncode: int | None  # None if it was stopped.
    output: str
    shadow: Overlay


@contextlib.contextmanager
def bounds_of(
    guards: Guards, writable: list[str], on_refusal: Callable[[str], None]
) -> Iterator[Bounds]:
    """A writable folder that is missing is made, and removed again if it stays empty."""
    paths = map(Path, writable)
    made = sorted({p for path in paths for p in (path, *path.parents) if not os.path.exists(p)})
    for path in made:
        with contextlib.suppress(OSError):
            path.mkdir()
    try:
        with _scratch_folder() as folder:
            yield Bounds(guards, writable, folder, caches.redirect_caches(folder), on_refusal)
    finally:
        for path in reversed(made):
            with contextlib.suppress(OSError):
                path.rmdir()


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="whyidle-", ignore_cleanup_errors=True) as name:
        yield os.path.realpath(name)


@contextlib.contextmanager
def trial(
    command: list[str],
    plan: dict[str, Any],
    bounds: Bounds,
    may_go_on: Callable[[], bool],
) -> Iterator[Ended]:
    """The recordings last until the block ends."""
    with _scratch_folder() as scratch:
        temporary = os.path.realpath(tempfile.gettempdir())
        writable = [bounds.caches, *bounds.writable]
        view: dict[str, Any] = {"root": f"{scratch}/files", "direct": [scratch, *writable]}
        view["aliases"] = {f"{scratch}/t": temporary}  # Short, for the sake of sockets.
        shadow = Overlay(**view)
        shadow.begin()
        os.symlink(shadow.locate(temporary, Access.MODIFY), f"{scratch}/t")
        # There, a shell's relative paths lead to the trial's files too.
        cwd = shadow.locate(os.curdir, Access.MODIFY)
        recording = Recording(Path(scratch, "run"), job_name(command))
        facts, batches, log = (Path(scratch, name) for name in ("facts", "batches", "output"))
        plan = {
            **plan,
            "shadow": view,
            "cache_view": caches.view_in(bounds.caches),
            "facts": str(facts),
            "batches": str(batches),
            "tracker_store": f"{scratch}/tracked",
            "guards": asdict(bounds.guards),
            "taken_ports": listening_ports() if bounds.guards.is_offline else [],
        }
        environment = _environment(recording, bounds)
        Path(scratch, "plan").write_text(json.dumps(plan))
        environment |= {probe.TRIAL_VARIABLE: f"{scratch}/plan", "TMPDIR": f"{scratch}/t"}
        orders = {
            "command": command,
            "cwd": cwd,
            "environment": {**environment, "PWD": cwd},
            "log": str(log),
            "scratch": scratch,
            "caches": bounds.caches,
            "writable": writable,
            "guards": asdict(bounds.guards),
        }
        returncode = _keep(orders, recording, facts, bounds.on_refusal, may_go_on)
        output = _tail(log).replace(shadow.root, "").replace(caches.view_in(bounds.caches), "")
        yield Ended(
            recording.folder, _facts_in(facts), _facts_in(batches), returncode, output, shadow
        )


def _environment(recording: Recording, bounds: Bounds) -> dict[str, str]:
    inherited = recording.job_environment().items()
    environment = {name: value for name, value in inherited if name not in _TRACKED_RUNS}
    environment |= {**_TRACKERS_OFF, **bounds.cache_variables, "PYTHONUNBUFFERED": "1"}
    if bounds.guards.is_offline:
        environment |= _OFFLINE
    if bounds.guards.has_own_network:
        environment |= _ON_LOOPBACK
    return environment


def _keep(
    orders: dict[str, Any],
    recording: Recording,
    facts: Path,
    on_refusal: Callable[[str], None],
    may_go_on: Callable[[], bool],
) -> int | None:
    def told() -> set[str]:
        so_far = _facts_in(facts)
        for fact in so_far:
            if fact["fact"] == "server":
                on_refusal(fact["address"])
        return {fact["fact"] for fact in so_far}

    returncode = None
    with subprocess.Popen(
        own_python(supervisor.__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Out of the reach of Ctrl+C.
    ) as process:
        assert process.stdin and process.stdout
        print(json.dumps(orders), file=process.stdin, flush=True)
        recording.sample(process.pid, orders["command"])
        try:
            while "stopped" not in (names := told()) and may_go_on():
                if "loop" not in names and unguarded_python_under(process.pid):
                    raise FailedError(_ESCAPED)
                if select.select([process.stdout], [], [], LOOK_EVERY_S)[0]:
                    returncode = int(process.stdout.readline() or 1)
                    break
            else:
                time.sleep(FLUSH_PERIOD_S + LOOK_EVERY_S)  # For other ranks, and workers.
        finally:
            with contextlib.suppress(BrokenPipeError):
                print("stop", file=process.stdin)
                process.stdin.close()
            process.wait()
            recording.finish(returncode or 0)
    told()
    return returncode


def _facts_in(file: Path) -> Facts:
    lines = file.read_text().splitlines(keepends=True) if file.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _tail(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - SHOWN_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""
