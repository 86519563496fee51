"""Says that a job hangs while it does."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from whyidle import journal
from whyidle.cli.messages import say, show
from whyidle.launch.signals import signals_blocked

LOOK_EVERY_S = 1.0
MOST_TIME_SHARE = 0.1  # Reading a large run takes a while.


@contextlib.contextmanager
def announcing_hangs(folder: Path) -> Iterator[None]:
    ended = threading.Event()
    with signals_blocked():
        threading.Thread(target=_guard, args=(folder, ended), daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _guard(folder: Path, ended: threading.Event) -> None:
    try:
        _watch(folder, ended)
    except Exception as error:  # noqa: BLE001  (No traceback of ours in the job's output.)
        say(f"stopped looking for hangs ({type(error).__name__}: {error})")


def _watch(folder: Path, ended: threading.Event) -> None:
    announced, wait_s = None, LOOK_EVERY_S
    while not ended.wait(wait_s):
        wait_s = LOOK_EVERY_S
        try:
            (folder / journal.FOLDER / journal.STILL).unlink()  # Only one launcher succeeds.
        except OSError:
            continue
        from whyidle import reports  # Only now, so that most jobs never load NumPy here.
        from whyidle.render.findings import render_finding
        from whyidle.render.style import Style

        began_s = time.thread_time()
        hang = reports.hang_in(folder)
        wait_s = max((time.thread_time() - began_s) / MOST_TIME_SHARE - 5, LOOK_EVERY_S)
        place = hang and (hang["rank"], hang["where"])
        if hang and place != announced and not ended.is_set():
            show(f"\nwhyidle: the job is stuck.\n{render_finding(hang, Style.of(sys.stderr))}")
        elif announced and not hang and not ended.is_set():
            say("the job is moving again.")
        announced = place
