"""Follows this machine's GPUs and host, with or without recording them."""

from __future__ import annotations

import socket
import threading
import time

import psutil

from whyidle import journal
from whyidle.analysis.rank_facts import BUSY_UTIL_PCT
from whyidle.launch.recording import Recording
from whyidle.launch.samplers.threads import Samplers
from whyidle.model import kinds
from whyidle.model.live import SPAN_S, View
from whyidle.model.readings import Gpu
from whyidle.model.run import Run
from whyidle.model.summary import working_util_pct
from whyidle.readers.run.launchers import launcher_of
from whyidle.readers.run.tail import Tail
from whyidle.watch.view import build_view
from whyidle.watch.when_idle import IdleTimer

FIRST_READING_WAIT_S = 5
_LACKS_WORK = {
    kind.name
    for kind in (
        kinds.LOW_GPU_UTILIZATION,
        kinds.MODERATE_GPU_UTILIZATION,
        kinds.BURSTY_GPU,
        kinds.GPU_UNUSED,
    )
}


class ThisMachine:
    """Samples in the background, and keeps the last minutes of readings in memory."""

    def __init__(self, recording: Recording | None) -> None:
        self.idle_timer = IdleTimer()
        self._recording = recording
        self._started_unix_s = time.time()
        self._tail = Tail(SPAN_S)
        self._tail_lock = threading.Lock()
        self._driver_has_answered = threading.Event()
        self._add_notes([("machine", {})])
        self._samplers = Samplers(self._add_notes)
        self._samplers.follow_the_machine()
        self._driver_has_answered.wait(FIRST_READING_WAIT_S)

    def _add_notes(self, notes: journal.Notes) -> None:
        self.idle_timer.add_notes(notes)
        with self._tail_lock:
            self._tail.add(journal.notes(notes))
        if self._recording:
            self._recording.write(notes)
        if any(name in ("gpu", "gap") for name, _ in notes):
            self._driver_has_answered.set()

    def look(self) -> View:
        now_unix_s = time.time()
        with self._tail_lock:
            readings = launcher_of(self._tail, now_unix_s)
        run = Run(
            name=socket.gethostname(),
            status="running",
            started_unix_s=self._started_unix_s,
            ended_unix_s=now_unix_s,
            gpus=readings.gpus,
            host=readings.host,
            gaps=readings.gaps,
            is_a_machine=True,
        )
        is_partial = now_unix_s - self._started_unix_s > SPAN_S
        view = build_view(run, socket.gethostname(), is_partial, silences_s={})
        view.notices += _pointer_to_attach(view, readings.gpus)
        return view

    def stop(self) -> None:
        self._samplers.stop()


def _pointer_to_attach(view: View, gpus: list[Gpu]) -> list[str]:
    """Return a notice if a GPU that has a program on it lacks work."""
    if not any(finding["kind"] in _LACKS_WORK for finding in view.report["findings"]):
        return []
    utils_pct = {gpu["index"]: working_util_pct(gpu) or 0 for gpu in view.report["gpus"]}
    in_use = [gpu for gpu in gpus if gpu.programs]
    if not in_use:
        return []
    idlest = min(in_use, key=lambda gpu: utils_pct.get(gpu.index, 0))
    if utils_pct.get(idlest.index, 0) >= BUSY_UTIL_PCT:
        return []
    command = "whyidle attach"
    pid = int(idlest.programs[0].split()[-1])
    if len(idlest.programs) == 1 and psutil.pid_exists(pid):  # A container has other ids.
        command += f" {pid}"
    return [f"To see why GPU {idlest.index} idles, with no restart: {command}"]
