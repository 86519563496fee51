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

# Flags of unshare(2).
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000

# Flags of mount(2).
_MS_RDONLY = 1
_MS_REMOUNT = 32
_MS_BIND = 1 << 12
_MS_REC = 1 << 14
_MS_SLAVE = 1 << 19
# A remount must repeat these, or an unprivileged one is refused.
_KEPT_OPTIONS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}

# From netdevice(7).
_SIOCSIFFLAGS = 0x8914
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
_IFF_UP = 1

# Drivers need these. Nobody keeps data there.
_LEFT_WRITABLE = re.compile(r"/proc(/.*)?|/dev(/pts)?")
# The GPU driver's daemons, and the look-up of user names.
_NEEDED_SOCKETS = re.compile(
    r"(/run/(nvidia[^/]*|nscd|systemd/userdb)|/tmp/nvidia-mps|/var/lib/sss/pipes)/.*"
)


def enter_own_network() -> None:
    """Leave this process only loopback, on which this machine's own addresses answer too."""
    own_addresses = {
        entry.address
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family == socket.AF_INET
    }
    _unshare(_CLONE_NEWNET)
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        for number, address in enumerate(own_addresses - {"127.0.0.1"}):
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                fields = (f"lo:{number}".encode(), socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))


def unix_sockets() -> tuple[list[str], list[str]]:
    """Return the paths at which servers listen: those that a job needs, and all others.

    A network namespace does not hide them. Those of a container's host show only as mounts.
    """
    lines = Path("/proc/net/unix").read_text(errors="surrogateescape").splitlines()
    paths = {line.split(maxsplit=7)[-1] for line in lines}
    paths.update(point for point, _, kind in _mounts() if kind in ("tmpfs", "devtmpfs"))
    paths.update(os.path.join(top, name) for top, _, names in os.walk("/run") for name in names)
    sockets = {
        os.path.realpath(path) for path in paths if path.startswith("/") and _is_socket(path)
    }
    needed = set(filter(_NEEDED_SOCKETS.fullmatch, sockets))
    return sorted(needed), sorted(sockets - needed)


def enter_own_mounts() -> None:
    """Make sure that no later mount of this process shows outside it. Automounts still come in."""
    _unshare(_CLONE_NEWNS)
    _mount(None, "/", _MS_REC | _MS_SLAVE)


def hide_servers(sockets: list[str], scratch: str) -> None:
    """Mount over these sockets, and let this machine's name be looked up with no name server."""
    for path in sockets:
        with contextlib.suppress(FileNotFoundError):
            _mount(os.devnull, path, _MS_BIND)
    with contextlib.suppress(FileNotFoundError):
        hosts = Path(scratch, "hosts")
        local_names = f"\n127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n"
        hosts.write_bytes(Path("/etc/hosts").read_bytes() + os.fsencode(local_names))
        _mount(str(hosts), "/etc/hosts", _MS_BIND)


def make_read_only(writable: list[str]) -> None:
    """Make every file system read-only but for these paths, and a new /dev/shm."""
    _replace_shared_memory()
    for path in filter(os.path.exists, writable):
        _mount(path, path, _MS_BIND | _MS_REC)
    for point, options, _ in _mounts():
        stays_writable = any(Path(point).is_relative_to(path) for path in writable)
        if stays_writable or point == SHARED_MEMORY or _LEFT_WRITABLE.fullmatch(point):
            continue
        flags = sum(_KEPT_OPTIONS.get(option, 0) for option in options)
        try:
            _mount(None, point, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | flags)
        except OSError:
            # The failure is harmless if the mount is covered by another, or cannot be written.
            if os.access(point, os.W_OK) and os.path.ismount(point):
                raise


def _replace_shared_memory() -> None:
    """Mount a new /dev/shm that also holds the entries of the real one.

    Workers and NCCL must make files there, and people stage data there.
    """
    if not os.path.isdir(SHARED_MEMORY):
        return
    real_fd = os.open(SHARED_MEMORY, os.O_RDONLY)
    usage = os.fstatvfs(real_fd)
    # As much room as the job would find, so that too many workers fail here as they would there.
    options = f"size={max(usage.f_bavail * usage.f_frsize, 1)},mode=1777".encode()
    linux.call("mount", b"tmpfs", SHARED_MEMORY.encode(), b"tmpfs", 0, options)
    for entry in os.scandir(real_fd):
        source = f"/proc/self/fd/{real_fd}/{entry.name}"
        target = Path(SHARED_MEMORY, entry.name)
        with contextlib.suppress(FileNotFoundError):
            if entry.is_symlink():
                target.symlink_to(os.readlink(source))
                continue
            if entry.is_dir():
                target.mkdir()
            else:
                target.touch()
            _mount(source, str(target), _MS_BIND | _MS_REC)
    os.close(real_fd)


def _unshare(kind: int) -> None:
    """Enter a namespace. Without the privilege, do so in a user namespace with the same ids."""
    try:
        linux.call("unshare", kind)
    except PermissionError:
        user = os.geteuid()
        group = os.getegid()
        linux.call("unshare", _CLONE_NEWUSER | kind)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def _mount(source: str | None, target: str, flags: int) -> None:
    try:
        encoded_source = None if source is None else os.fsencode(source)
        linux.call("mount", encoded_source, os.fsencode(target), None, flags, None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None


def _mounts() -> list[tuple[str, list[str], str]]:
    """Return each mount's point, options and type. Of two at one point, the upper one is kept."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        kind = fields[fields.index(b"-") + 1]
        mounts[point] = (os.fsdecode(point), fields[5].decode().split(","), os.fsdecode(kind))
    return list(mounts.values())


def _is_socket(path: str) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False
