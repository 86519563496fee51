"""Follows this machine's GPUs and host, with or without recording them."""

from __future__ import annotations

import socket
import threading
import time

from whyidle import journal
from whyidle.launch.recording import Recording
from whyidle.launch.samplers.threads import Samplers
from whyidle.model.live import SPAN_S, View
from whyidle.model.run import Run
from whyidle.readers.run.launchers import launcher_of
from whyidle.readers.run.tail import Tail
from whyidle.watch.view import build_view
from whyidle.watch.when_idle import IdleTimer

FIRST_READING_WAIT_S = 5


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
        return build_view(run, socket.gethostname(), is_partial, silences_s={})

    def stop(self) -> None:
        self._samplers.stop()
