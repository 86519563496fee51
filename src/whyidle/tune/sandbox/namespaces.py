"""Gives a process a read-only view of the files, and a network that leads nowhere."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import stat
import struct
from pathlib import Path

import psutil

from whyidle.launch import linux

SHARED_MEMORY = "/dev/shm"

_NEW_MOUNTS, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19
# A remount must repeat these, or an unprivileged one is refused.
_KEPT_OPTIONS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_SET_FLAGS, _SET_ADDRESS, _SET_NETMASK, _UP = 0x8914, 0x8916, 0x891C, 1

# Drivers need these. Nobody keeps data there.
_LEFT_WRITABLE = re.compile(r"/proc(/.*)?|/dev(/pts)?")
# The GPU driver's daemons, and the look-up of user names.
_NEEDED_SOCKETS = re.compile(
    r"(/run/(nvidia[^/]*|nscd|systemd/userdb)|/tmp/nvidia-mps|/var/lib/sss/pipes)/.*"
)


def enter_own_network() -> None:
    """Leave this process only loopback, on which this machine's own addresses answer too."""
    interfaces = psutil.net_if_addrs().values()
    own = {its.address for each in interfaces for its in each if its.family == socket.AF_INET}
    _unshare(_NEW_NETWORK)
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(own - {"127.0.0.1"}):
            for request, value in ((_SET_ADDRESS, address), (_SET_NETMASK, "255.255.255.255")):
                fields = f"lo:{number}".encode(), socket.AF_INET, socket.inet_aton(value)
                fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))


def unix_sockets() -> tuple[list[str], list[str]]:
    """Return the paths at which servers listen: those that a job needs, and all others.

    A network namespace does not hide them. Those of a container's host are only in its mounts.
    """
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").splitlines()
    paths = {line.split(maxsplit=7)[-1] for line in lines}
    paths.update(point for point, _, kind in _mounts() if kind in ("tmpfs", "devtmpfs"))
    paths.update(os.path.join(top, name) for top, _, names in os.walk("/run") for name in names)
    found = {
        os.path.realpath(path) for path in paths if path.startswith("/") and _is_a_socket(path)
    }
    needed = set(filter(_NEEDED_SOCKETS.fullmatch, found))
    return sorted(needed), sorted(found - needed)


def enter_own_mounts() -> None:
    """Make sure that no later mount of this process shows outside it. Automounts still come in."""
    _unshare(_NEW_MOUNTS)
    _mount(None, "/", _RECURSIVE | _SLAVE)


def hide_servers(sockets: list[str], scratch: str) -> None:
    """Cover these sockets, and let this machine's name be looked up with no name server."""
    for path in sockets:
        with contextlib.suppress(FileNotFoundError):
            _mount(os.devnull, path, _BIND)
    with contextlib.suppress(FileNotFoundError):
        hosts = Path(scratch, "hosts")
        own = f"\n127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n"
        hosts.write_bytes(Path("/etc/hosts").read_bytes() + os.fsencode(own))
        _mount(str(hosts), "/etc/hosts", _BIND)


def make_read_only(writable: list[str]) -> None:
    """Make every file system read-only but for these paths, and a new /dev/shm."""
    _replace_shared_memory()
    for path in filter(os.path.exists, writable):
        _mount(path, path, _BIND | _RECURSIVE)
    for point, options, _ in _mounts():
        is_named = any(Path(point).is_relative_to(path) for path in writable)
        if is_named or point == SHARED_MEMORY or _LEFT_WRITABLE.fullmatch(point):
            continue
        flags = sum(_KEPT_OPTIONS.get(option, 0) for option in options)
        try:
            _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | flags)
        except OSError:
            if os.access(point, os.W_OK) and os.path.ismount(point):  # Not one that is covered.
                raise


def _replace_shared_memory() -> None:
    """Workers and NCCL must make files there, and people stage data there."""
    if not os.path.isdir(SHARED_MEMORY):
        return
    real = os.open(SHARED_MEMORY, os.O_RDONLY)
    usage = os.fstatvfs(real)
    # As much room as the job would find, so that too many workers fail here as they would there.
    options = f"size={max(usage.f_bavail * usage.f_frsize, 1)},mode=1777".encode()
    linux.call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", 0, options)
    for entry in os.scandir(real):
        source, target = f"/proc/self/fd/{real}/{entry.name}", Path(SHARED_MEMORY, entry.name)
        with contextlib.suppress(FileNotFoundError):
            if entry.is_symlink():
                target.symlink_to(os.readlink(source))
                continue
            if entry.is_dir():
                target.mkdir()
            else:
                target.touch()
            _mount(source, str(target), _BIND | _RECURSIVE)
    os.close(real)


def _unshare(kind: int) -> None:
    """Without the privilege, a user namespace gives it. The user keeps their own id there."""
    try:
        linux.call("unshare", kind)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        linux.call("unshare", _NEW_USERS | kind)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _mount(source: str | None, target: str, flags: int) -> None:
    try:
        given = None if source is None else os.fsencode(source)
        linux.call("mount", given, os.fsencode(target), None, flags, None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None


def _mounts() -> list[tuple[str, list[str], str]]:
    """Return the point, options and type of each. Of two at one point, the upper one."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        kind = fields[fields.index(b"-") + 1]
        found[point] = os.fsdecode(point), fields[5].decode().split(","), os.fsdecode(kind)
    return list(found.values())


def _is_a_socket(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False
