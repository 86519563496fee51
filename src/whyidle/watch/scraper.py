"""Records an inference server's metrics, on a thread of its own."""

from __future__ import annotations

import os
import threading
import time

from whyidle.launch.recording import Recording
from whyidle.launch.samplers.server import Endpoint, ScrapeError
from whyidle.model.gaps import GapId
from whyidle.model.serving import Scrape


class Scraper:
    def __init__(
        self, endpoint: Endpoint, first: Scrape, recording: Recording, interval_s: float
    ) -> None:
        self.trouble: str | None = None
        self._endpoint, self._recording, self._stopping = endpoint, recording, threading.Event()
        recording.sample(os.getpid(), ["whyidle", "watch"])
        if not endpoint.is_local:
            why = "The server seems to be on another machine, and the readings are this one's."
            recording.note(
                "gap", id=GapId.SERVER_MACHINE.value, what="the server's own GPUs and host", why=why
            )
        recording.note("scrape", **vars(first))
        self._thread = threading.Thread(target=self._record, args=(first, interval_s), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """After one last scrape."""
        self._stopping.set()
        self._thread.join()

    def _record(self, last: Scrape, interval_s: float) -> None:
        is_the_last = False
        while not is_the_last:
            is_the_last = self._stopping.wait(interval_s)
            try:
                scrape = self._endpoint.scrape()
            except ScrapeError as error:
                self._recording.note("scrape_failed", unix_s=time.time())
                self.trouble = f"{error}; still trying."
                continue
            # Most values stand still, so only those that moved are stored. None is one that went.
            names = sorted(scrape.values.keys() | last.values.keys())
            moved = {n: x for n in names if (x := scrape.values.get(n)) != last.values.get(n)}
            self._recording.note("scrape", **{**vars(scrape), "values": moved})
            last, self.trouble = scrape, None
