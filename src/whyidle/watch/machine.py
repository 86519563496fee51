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
from whyidle.watch.view import view_of
from whyidle.watch.when_idle import Idleness

FIRST_READING_WAIT_S = 5


class ThisMachine:
    def __init__(self, recording: Recording | None) -> None:
        self.idleness = Idleness()
        self._recording, self._started_unix_s = recording, time.time()
        self._tail, self._lock = Tail(SPAN_S), threading.Lock()
        self._driver_has_answered = threading.Event()
        self._take([("machine", {})])
        self._samplers = Samplers(self._take)
        self._samplers.follow_the_machine()
        self._driver_has_answered.wait(FIRST_READING_WAIT_S)

    def _take(self, notes: journal.Notes) -> None:
        self.idleness.see(notes)
        with self._lock:
            self._tail.add(journal.notes(notes))
        if self._recording:
            self._recording.write(notes)
        if any(name in ("gpu", "gap") for name, _ in notes):
            self._driver_has_answered.set()

    def look(self) -> View:
        now_unix_s = time.time()
        with self._lock:
            seen = launcher_of(self._tail, now_unix_s)
        run = Run(
            name=socket.gethostname(),
            status="running",
            started_unix_s=self._started_unix_s,
            ended_unix_s=now_unix_s,
            gpus=seen.gpus,
            host=seen.host,
            gaps=seen.gaps,
            is_a_machine=True,
        )
        return view_of(run, socket.gethostname(), now_unix_s - self._started_unix_s > SPAN_S, {})

    def stop(self) -> None:
        self._samplers.stop()
