"""Puts a trial behind the kernel's guards, and checks whether this machine has them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil

from whyidle.launch import linux
from whyidle.tune.sandbox import landlock, namespaces

# Drivers and shared memory need to write here.
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys")


@dataclass(frozen=True)
class Guards:
    """What confines a trial, besides the probe's redirection of Python's file calls."""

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
        landlock.confine([scratch, *writable, *_SYSTEM_FOLDERS], needed_sockets)


def why_unavailable(guards: Guards, scratch: str) -> str | None:
    """Return why the kernel refuses these guards, if it does. A child process tries them."""
    if sys.platform != "linux":
        return "this is not Linux"
    return _failure_in_a_child(partial(enter, guards, scratch, []))


def listening_ports() -> list[int]:
    """Return the ports at which this machine's servers listen, by TCP or UDP."""
    try:
        connections = psutil.net_connections()
    except psutil.AccessDenied:  # As on macOS.
        return []
    return sorted(
        {socket.laddr.port for socket in connections if socket.laddr and not socket.raddr}
    )


def _failure_in_a_child(action: Callable[[], None]) -> str | None:
    """Run the action in a forked child, and return why it failed, if it did."""
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        try:
            action()
            os._exit(0)
        except OSError as error:
            message = ": ".join(filter(None, (error.filename, error.strerror)))
            os.write(write_fd, os.fsencode(message))
        finally:
            os._exit(1)
    os.close(write_fd)
    with open(read_fd, errors="replace") as pipe:
        message = pipe.read()
    _, status = os.waitpid(child_pid, 0)
    if status:
        return message or "the attempt was killed"
    return None
