"""The process between `tune` and a trial. It leaves nothing behind, even if `tune` is killed.

It reads its orders from one line of its input, and ends the trial at the next line or at the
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

# Given a moment, these remove the shared memory of those that were killed.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
CLEANING_S, PATIENCE_S = 1, 30


def _end_all_descendants() -> None:
    began_s = time.monotonic()
    while family := psutil.Process().children(recursive=True):
        waited_s = time.monotonic() - began_s
        if waited_s > PATIENCE_S:  # Stuck in a driver. It dies when that lets it go.
            return
        for process in family:
            with contextlib.suppress(psutil.Error):
                is_a_cleaner = any(name in " ".join(process.cmdline()) for name in _CLEANERS)
                if waited_s > CLEANING_S or not is_a_cleaner:
                    process.kill()
        psutil.wait_procs(family, timeout=0.05)


def _enter_the_trial(orders: dict[str, Any]) -> None:
    """Between fork and exec. The directory is entered last, so that it is on the new mounts."""
    try:
        guards.enter(guards.Guards(**orders["guards"]), orders["scratch"], orders["writable"])
        os.chdir(orders["cwd"])
    except OSError as error:
        os.write(2, os.fsencode(f"The trial cannot be guarded: {error}\n"))
        raise


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    orders, was_asked = json.loads(sys.stdin.readline()), False
    linux.adopt_orphans()
    try:
        with open(orders["log"], "ab") as log:
            try:
                job = subprocess.Popen(
                    orders["command"],
                    env=orders["environment"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=partial(_enter_the_trial, orders),
                )
            except (OSError, subprocess.SubprocessError) as error:
                log.write(f"{error}\n".encode(errors="replace"))
                print(127, flush=True)
            else:
                while job.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
                    pass
                if job.returncode is not None:
                    print(job.returncode, flush=True)
        was_asked = bool(sys.stdin.readline())
    finally:
        _end_all_descendants()
        if not was_asked:
            for folder in (orders["scratch"], orders["caches"]):
                shutil.rmtree(folder, ignore_errors=True)
