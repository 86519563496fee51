"""Fetches a server's metrics from the one address that the user gave."""

from __future__ import annotations

import base64
import contextlib
import http.client
import os
import socket
import threading
import time
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from whyidle.errors import WhyidleError
from whyidle.model.serving import Scrape
from whyidle.readers.serving.metrics import read_scrapes

TOKEN_VARIABLE = "WHYIDLE_METRICS_TOKEN"
PATIENCE_S = 5
LARGEST_BYTES = 32 << 20

_HINTS = {
    401: f"; put its key in {TOKEN_VARIABLE}",
    404: "; metrics are usually at /metrics, and SGLang needs --enable-metrics",
    501: "; llama.cpp's server needs --metrics",
}


class ScrapeError(WhyidleError):
    """A server's metrics could not be fetched."""


class Endpoint:
    """Not urllib, which would go to a proxy, and follow a redirect, to other addresses."""

    def __init__(self, url: str) -> None:
        try:
            self._url = parts = urlsplit(url if "://" in url else f"http://{url}")
            self._port = parts.port
        except ValueError as error:
            raise ScrapeError(f"not a URL ({error})") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ScrapeError("not an http or https URL, such as http://localhost:8000/metrics")
        # Without its password and query, which may hold a key.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._host = parts.hostname

    @property
    def is_local(self) -> bool:
        own = ("localhost", "::1", "0.0.0.0", socket.gethostname().lower())
        return self._host in own or self._host.startswith("127.")

    def scrape(self) -> Scrape:
        asked_unix_s = time.time()
        try:
            page = self._fetch()
        except TimeoutError:
            raise ScrapeError(f"{self.name}: no answer in {PATIENCE_S} s") from None
        except OSError as error:
            raise ScrapeError(f"{self.name}: {error.strerror or error}") from None
        except (http.client.HTTPException, ValueError) as error:
            raise ScrapeError(f"{self.name}: no proper HTTP ({type(error).__name__})") from None
        scrapes, _ = read_scrapes(page.decode(errors="replace").splitlines())
        if not scrapes:
            hint = "" if self._url.path.endswith("metrics") else "; they are usually at /metrics"
            raise ScrapeError(f"{self.name}: not the metrics of vLLM, SGLang or llama.cpp{hint}")
        return replace(scrapes[0], unix_s=(asked_unix_s + time.time()) / 2)

    def _headers(self) -> dict[str, str]:
        if self._url.username:
            pair = unquote(f"{self._url.username}:{self._url.password or ''}")
            return {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _fetch(self) -> bytes:
        url, is_late = self._url, threading.Event()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        with contextlib.closing(kind(self._host, self._port, timeout=PATIENCE_S)) as connection:
            connection.connect()
            # The socket's own time-out starts again with each byte.
            timer = threading.Timer(PATIENCE_S, _hang_up, (connection.sock, is_late))
            timer.start()
            try:
                target = (url.path or "/") + (f"?{url.query}" if url.query else "")
                connection.request("GET", target, headers=self._headers())
                response = connection.getresponse()
                page = response.read(LARGEST_BYTES + 1) if response.status == 200 else b""
            finally:
                timer.cancel()
                if is_late.is_set():
                    raise TimeoutError
        if response.status != 200:
            hint = _HINTS.get(response.status, "")
            hint = "; redirects are not followed" if response.status // 100 == 3 else hint
            raise ScrapeError(f"{self.name}: HTTP status {response.status}{hint}")
        if len(page) > LARGEST_BYTES:
            raise ScrapeError(f"{self.name}: over {LARGEST_BYTES >> 20} MiB, so not metrics")
        if response.length:  # Half a page would pass for a restart.
            raise ScrapeError(f"{self.name}: the answer was cut short")
        return page


def _hang_up(link: socket.socket, is_late: threading.Event) -> None:
    is_late.set()
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
