"""The process between `tune` and a trial. It leaves nothing behind, even if `tune` is killed.

It reads a request from one line of its input, and ends the trial at the next line or at the
input's end. If the trial ends first, it prints the exit status.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from typing import Any

import psutil

from whyidle.launch import linux
from whyidle.tune.sandbox import guards

# Given a moment, these remove the shared memory of the processes that were killed.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
CLEANER_GRACE_S = 1
KILL_TIMEOUT_S = 30
POLL_PERIOD_S = 0.05
CANNOT_START_STATUS = 127  # As in a shell.


def _kill_descendants() -> None:
    began_s = time.monotonic()
    while True:
        descendants = psutil.Process().children(recursive=True)
        waited_s = time.monotonic() - began_s
        # One that outlasts the time-out is stuck in a driver, and dies when that lets it go.
        if not descendants or waited_s > KILL_TIMEOUT_S:
            return
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                is_cleaner = any(name in " ".join(process.cmdline()) for name in _CLEANERS)
                if waited_s > CLEANER_GRACE_S or not is_cleaner:
                    process.kill()
        psutil.wait_procs(descendants, timeout=POLL_PERIOD_S)


def _enter_sandbox(request: dict[str, Any]) -> None:
    """Guard the job's process, between fork and exec."""
    try:
        guards.enter(guards.Guards(**request["guards"]), request["scratch"], request["writable"])
        os.chdir(request["cwd"])  # Last, so that the directory is on the new mounts.
    except OSError as error:
        os.write(2, os.fsencode(f"The trial cannot be guarded: {error}\n"))
        raise


def _run_job(request: dict[str, Any]) -> None:
    """Start the job, and wait until it ends or `tune` wants it stopped."""
    with open(request["log"], "ab") as log:
        try:
            job = subprocess.Popen(
                request["command"],
                env=request["environment"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=partial(_enter_sandbox, request),
            )
        except (OSError, subprocess.SubprocessError) as error:
            log.write(f"{error}\n".encode(errors="replace"))
            print(CANNOT_START_STATUS, flush=True)
            return
        while job.poll() is None:
            if select.select([sys.stdin], [], [], POLL_PERIOD_S)[0]:
                return
        print(job.returncode, flush=True)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    request = json.loads(sys.stdin.readline())
    was_asked_to_stop = False
    linux.adopt_orphans()
    try:
        _run_job(request)
        was_asked_to_stop = bool(sys.stdin.readline())
    finally:
        _kill_descendants()
        if not was_asked_to_stop:  # `tune` may be gone, and unable to clean up.
            for folder in (request["scratch"], request["caches"]):
                shutil.rmtree(folder, ignore_errors=True)
