"""Records an inference server's metrics, on a thread of its own."""

from __future__ import annotations

import os
import threading
import time

from whyidle.launch.recording import Recording
from whyidle.launch.samplers.server import Endpoint, ScrapeError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.serving import Scrape


class Scraper:
    """Scrapes an endpoint into a recording at intervals, and keeps trying after a failure."""

    def __init__(
        self, endpoint: Endpoint, first: Scrape, recording: Recording, interval_s: float
    ) -> None:
        self.failure: str | None = None  # Why the latest scrape failed, if it did.
        self._endpoint = endpoint
        self._recording = recording
        self._stopping = threading.Event()
        recording.sample(os.getpid(), ["whyidle", "watch"])
        if not endpoint.is_local:
            why = "The server seems to be on another machine, and the readings are this one's."
            gap = Gap(GapId.SERVER_MACHINE, "the server's own GPUs and host", why)
            recording.write([gap.as_note()])
        recording.note("scrape", **vars(first))
        self._thread = threading.Thread(target=self._record, args=(first, interval_s), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Scrape once more, and then stop."""
        self._stopping.set()
        self._thread.join()

    def _record(self, previous: Scrape, interval_s: float) -> None:
        is_stopping = False
        while not is_stopping:
            is_stopping = self._stopping.wait(interval_s)
            try:
                scrape = self._endpoint.scrape()
            except ScrapeError as error:
                self._recording.note("scrape_failed", unix_s=time.time())
                self.failure = f"{error}; still trying."
                continue
            fields = vars(scrape) | {"values": _changed_values(previous, scrape)}
            self._recording.note("scrape", **fields)
            previous = scrape
            self.failure = None


def _changed_values(previous: Scrape, scrape: Scrape) -> dict[str, float | None]:
    """Return only the values that changed, since most do not. One that vanished is None."""
    return {
        name: scrape.values.get(name)
        for name in sorted(scrape.values.keys() | previous.values.keys())
        if scrape.values.get(name) != previous.values.get(name)
    }
