"""Which of the kernel's guards a trial gets, and whether this machine has them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from whyidle.launch import linux
from whyidle.tune.sandbox import landlock, namespaces

# The system's own, which drivers and shared memory need.
_SYSTEM = ("/dev", "/proc", "/sys")


@dataclass(frozen=True)
class Guards:
    """What keeps a trial in, besides the probe's redirection of Python's file calls."""

    has_read_only_mounts: bool = False
    has_landlock: bool = False
    has_own_network: bool = False
    is_offline: bool = False  # Without a network of its own, only Python's sockets obey this.


def enter(guards: Guards, scratch: str, writable: list[str]) -> None:
    """Put this process, and all that it starts, behind the guards. It must have one thread."""
    needed_sockets: list[str] | None = None
    other_sockets: list[str] = []
    if guards.has_own_network:
        needed_sockets, other_sockets = namespaces.unix_sockets()
        namespaces.enter_own_network()
    if guards.has_own_network or guards.has_read_only_mounts:
        namespaces.enter_own_mounts()
    if guards.has_own_network:
        namespaces.hide_servers(other_sockets, scratch)
    if guards.has_read_only_mounts:
        namespaces.make_read_only([scratch, *writable])
        linux.forbid_new_privileges()
    if guards.has_landlock:
        landlock.confine([scratch, *writable, *_SYSTEM], needed_sockets)


def why_not(guards: Guards, scratch: str) -> str | None:
    """Return why the kernel refuses these guards, if it does. A child process tries them."""
    if sys.platform != "linux":
        return "this is not Linux"
    return _failure_in_a_child(partial(enter, guards, scratch, []))


def listening_ports() -> list[int]:
    """Return the ports at which this machine's servers listen, by TCP or UDP."""
    try:
        return sorted(
            {its.laddr.port for its in psutil.net_connections() if its.laddr and not its.raddr}
        )
    except psutil.AccessDenied:  # As on macOS.
        return []


def _failure_in_a_child(action: Callable[[], None]) -> str | None:
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        except OSError as error:
            os.write(writer, os.fsencode(": ".join(filter(None, (error.filename, error.strerror)))))
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, errors="replace") as pipe:
        said = pipe.read()
    if os.waitpid(child, 0)[1]:
        return said or "the attempt was killed"
    return None
