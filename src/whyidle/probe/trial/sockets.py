"""Logs the servers that an offline trial asks for, and refuses them if the kernel does not."""

from __future__ import annotations

import contextlib
import errno
import functools
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any

from whyidle.probe.trial.overlay import Access
from whyidle.probe.trial.plan import log_event, overlay, plan

_ADDRESS_POSITIONS = {"connect": 0, "connect_ex": 0, "sendto": -1}  # Among a method's arguments.


def _is_this_machine(host: object) -> bool:
    if isinstance(host, bytes):
        name = os.fsdecode(host)
    else:
        name = str(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.partition(".")[0] in ("localhost", socket.gethostname().partition(".")[0])
    if address.is_loopback or address.is_unspecified:
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as test:
        test.bind((name, 0))  # Only one of this machine's addresses can be bound.
        return True
    return False


def _is_trials_own_socket(path: str) -> bool:
    """Return whether a Unix socket has no file, or has it in the trial's scratch folder."""
    if not path or path.startswith("\0"):
        return True
    return overlay.locate(path, Access.READ).startswith(os.path.dirname(overlay.root))


def _outside_server(client: socket.socket, address: Any) -> str | None:
    """Return the server's name, unless it may be the trial's own."""
    if client.family == socket.AF_UNIX and isinstance(address, str | bytes):
        path = os.fsdecode(address)
        if _is_trials_own_socket(path):
            return None
        return path
    if client.family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple):
        return None
    host, port = address[:2]
    if _is_this_machine(host) and port not in plan["taken_ports"]:
        return None
    return f"{host}:{port}"


def _guard_method(name: str) -> Callable[..., Any]:
    original = getattr(socket.socket, name)

    @functools.wraps(original)
    def call(client: socket.socket, *args: Any) -> Any:
        # Connecting a datagram socket sends nothing. Jobs do it to find their own address.
        sends = name == "sendto" or client.type != socket.SOCK_DGRAM
        server = None
        if args:
            server = _outside_server(client, args[_ADDRESS_POSITIONS[name]])
        if server and sends:
            log_event("server", address=server)
        if server and not plan["guards"]["has_own_network"]:
            if name == "connect_ex":
                return errno.ENETUNREACH
            raise OSError(errno.ENETUNREACH, f"a trial may not reach {server}")
        return original(client, *args)

    return call


def _log_failed_lookups(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(host, *args, **kwargs)
        except socket.gaierror:
            if not _is_this_machine(host):
                log_event("server", address=os.fsdecode(host))
            raise

    return getaddrinfo


def install() -> None:
    if plan["guards"]["is_offline"]:
        for name in _ADDRESS_POSITIONS:
            setattr(socket.socket, name, _guard_method(name))
        socket.getaddrinfo = _log_failed_lookups(socket.getaddrinfo)
