"""Tells `tune` which servers an offline trial asks for, and refuses them if the kernel does not."""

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
from whyidle.probe.trial.plan import plan, shadow, tell

_METHODS = {"connect": 0, "connect_ex": 0, "sendto": -1}  # With the place of the address.


def _is_this_machine(host: object) -> bool:
    name = os.fsdecode(host) if isinstance(host, bytes) else str(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.partition(".")[0] in ("localhost", socket.gethostname().partition(".")[0])
    if address.is_loopback or address.is_unspecified:
        return True
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as test:
        test.bind((name, 0))  # Only an address of one's own can be bound.
        return True
    return False


def _is_a_real_file(path: str) -> bool:
    """The trial's own sockets are in its scratch folder, or have no path."""
    if not path or path.startswith("\0"):
        return False
    return not shadow.locate(path, Access.READ).startswith(os.path.dirname(shadow.root))


def _outside(client: socket.socket, address: Any) -> str | None:
    """Return the server's name, unless it may be the trial's own."""
    if client.family == socket.AF_UNIX and isinstance(address, str | bytes):
        path = os.fsdecode(address)
        return path if _is_a_real_file(path) else None
    if client.family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple):
        return None
    host, port = address[:2]
    if _is_this_machine(host) and port not in plan["taken_ports"]:
        return None
    return f"{host}:{port}"


def _guarded(name: str) -> Callable[..., Any]:
    original = getattr(socket.socket, name)

    @functools.wraps(original)
    def call(client: socket.socket, *args: Any) -> Any:
        # Connecting a datagram socket sends nothing. Jobs do it to find their own address.
        sends = name == "sendto" or client.type != socket.SOCK_DGRAM
        if args and (server := _outside(client, args[_METHODS[name]])):
            if sends:
                tell("server", address=server)
            if not plan["guards"]["has_own_network"]:
                if name == "connect_ex":
                    return errno.ENETUNREACH
                raise OSError(errno.ENETUNREACH, f"a trial may not reach {server}")
        return original(client, *args)

    return call


def _watching_names(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def getaddrinfo(host: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(host, *args, **kwargs)
        except socket.gaierror:
            if not _is_this_machine(host):
                tell("server", address=os.fsdecode(host))
            raise

    return getaddrinfo


def install() -> None:
    if plan["guards"]["is_offline"]:
        for name in _METHODS:
            setattr(socket.socket, name, _guarded(name))
        socket.getaddrinfo = _watching_names(socket.getaddrinfo)
