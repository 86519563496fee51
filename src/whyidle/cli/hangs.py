"""Says that a job hangs while it does."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from whyidle import journal
from whyidle.cli.output import say, show
from whyidle.launch.command import own_python
from whyidle.model.summary import Finding

LOOK_EVERY_S = 1.0
MOST_TIME_SHARE = 0.1  # Reading a large run takes a while.


@contextlib.contextmanager
def announcing_hangs(folder: Path) -> Iterator[None]:
    ended = threading.Event()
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
        from whyidle.render.findings import render_finding
        from whyidle.render.style import Style

        hang, cost_s = _read_apart(folder)
        wait_s = max(cost_s / MOST_TIME_SHARE - 5, LOOK_EVERY_S)
        place = hang and (hang["rank"], hang["where"])
        if hang and place != announced and not ended.is_set():
            show(f"\nwhyidle: the job is stuck.\n{render_finding(hang, Style.of(sys.stderr))}")
        elif announced and not hang and not ended.is_set():
            say("the job is moving again.")
        announced = place


def _read_apart(folder: Path) -> tuple[Finding | None, float]:
    """A large run takes much memory, and if the launcher were killed for that, so were the job."""
    command = own_python(__name__, str(folder))
    reader = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if reader.returncode:
        last_line = reader.stderr.strip().rpartition("\n")[2]
        raise ChildProcessError(last_line or f"the reader ended with status {reader.returncode}")
    hang, cost_s = json.loads(reader.stdout)
    return hang, cost_s


def main(folder: str) -> None:
    """Print the run's current hang, if any, and the CPU seconds that finding it took."""
    from whyidle import pipeline

    began_s = time.process_time()
    hang = pipeline.hang_in(Path(folder))
    print(json.dumps([hang, time.process_time() - began_s]))
