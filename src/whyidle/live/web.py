"""Serves the latest view: as a page, as Prometheus text and as JSON."""

from __future__ import annotations

import contextlib
import errno
import http.server
import ipaddress
import socket
import socketserver
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from whyidle.model.live import View
from whyidle.render.data import render_json
from whyidle.render.html.pages import render_live_html
from whyidle.render.prometheus import render_prometheus

USUAL_PORT = 9417
PATIENCE_S = 10

_ROUTES: dict[str, tuple[str, Callable[[View], str]]] = {
    "/": ("text/html", render_live_html),
    "/metrics": (
        "text/plain; version=0.0.4",
        lambda v: render_prometheus(v.report, v.name, v.gpus),
    ),
    "/summary.json": ("application/json", lambda view: render_json(view.report)),
}


class Website(socketserver.ThreadingTCPServer):
    """Not HTTPServer, which asks the network for this machine's name."""

    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.view: View | None = None
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        address, port = self.socket.getsockname()[:2]
        self.is_private = _is_loopback(address)
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/"
        threading.Thread(target=self.serve_forever, daemon=True).start()


def open_website(host: str, port: int | None) -> Website:
    try:
        return Website(host, USUAL_PORT if port is None else port)
    except OSError as error:
        if port is not None or error.errno != errno.EADDRINUSE:
            raise
        return Website(host, 0)


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Website
    timeout = PATIENCE_S

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The browser went away.
            super().handle()

    def do_GET(self) -> None:
        route, view = _ROUTES.get(self.path.partition("?")[0]), self.server.view
        # Any web page could otherwise read it, by pointing a name of its own at 127.0.0.1.
        if self.server.is_private and not _is_loopback(self._name_asked_for()):
            self._send(403, "text/plain", "Ask for localhost, or give whyidle watch --host.\n")
        elif route is None:
            self._send(404, "text/plain", f"There are only {', '.join(_ROUTES)}\n")
        elif view is None:
            self._send(503, "text/plain", "Still reading the run.\n")
        else:
            self._send(200, route[0], route[1](view))

    def _name_asked_for(self) -> str:
        try:
            return urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or ""
        except ValueError:
            return ""

    def _send(self, status: int, kind: str, text: str) -> None:
        data = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, format: str, *args: object) -> None:
        pass
