"""The process between `tune` and a trial. It leaves nothing behind, even if `tune` is killed.

It reads its orders from one line of its input, and ends the trial at the next line or at the
input's end. If the trial ends first, it prints the exit status.
"""

from __future__ import annotations

import contextlib
import json
import select
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import psutil

from whyidle.launch import landlock

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER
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


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    orders = json.loads(sys.stdin.readline())
    writable, was_asked = orders["writable"], False
    if sys.platform == "linux":
        landlock.prctl(_ADOPT_ORPHANS)
    try:
        with open(orders["log"], "ab") as log:
            try:
                job = subprocess.Popen(
                    orders["command"],
                    cwd=orders["cwd"],
                    env=orders["environment"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=partial(landlock.allow_writes_only_under, writable)
                    if writable
                    else None,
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
            shutil.rmtree(orders["scratch"], ignore_errors=True)


if __name__ == "__main__":
    main()
