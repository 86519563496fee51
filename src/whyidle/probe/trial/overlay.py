"""A copy-on-write overlay of the whole file system, made of symbolic links.

Under `root`, each entry is either the trial's own or a placeholder: a link to the real entry. When
something in a folder is about to change, the folder becomes the trial's own and is filled with
placeholders. So deleting or renaming touches only a link, and native code can use the same tree.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import fcntl
import os
import stat
from collections.abc import Iterator

# Bound now, before a trial replaces them.
from os import chmod, getcwd, mkdir, readlink, scandir, symlink, unlink
from os import open as os_open
from os import stat as os_stat

PLACEHOLDER_PREFIX = "/././."  # Tells a placeholder's target from that of a user's link.
MAX_COPY_BYTES = 1 << 30
MAX_LINKS = 40  # In one path, as in Linux.
_UNLISTED = ".whyidle-unlisted"  # A link to the real folder, if that cannot be listed.


class Access(enum.Enum):
    """What a file call does to a path."""

    READ = enum.auto()
    READ_NO_FOLLOW = enum.auto()  # A link at the end of the path is not followed.
    CREATE = enum.auto()  # The call fails if the entry exists.
    REMOVE = enum.auto()  # Also renaming.
    REPLACE = enum.auto()  # The old contents are discarded.
    MODIFY = enum.auto()


_READS = (Access.READ, Access.READ_NO_FOLLOW)
_FOLLOWS_LAST_LINK = (Access.READ, Access.REPLACE, Access.MODIFY)


class Overlay:
    """Maps the paths that a job uses to the ones that the kernel should get.

    `aliases` maps links that lead under `root` to the real folders that they represent. Writes
    under a `direct` path bypass the overlay. With `keeps_links_inside`, a user's link that a write
    passes through is pointed into the overlay, so that native code finds the write by that path.
    """

    def __init__(
        self,
        root: str,
        aliases: dict[str, str],
        direct: list[str],
        keeps_links_inside: bool = False,
    ) -> None:
        self.root = root
        self._direct = frozenset(direct)
        self._keeps_links_inside = keeps_links_inside
        self._prefixes = {root: "", **aliases}

    def begin(self) -> None:
        """Create the root folder, with a placeholder for each entry of /."""
        _mirror_folder(self.root, "")

    def visible_path(self, path: str) -> str:
        """Return the path as the job should see it, without the overlay's root or an alias."""
        for prefix, real in self._prefixes.items():
            if path == prefix or path.startswith(prefix + os.sep):
                return real + path.removeprefix(prefix) or os.sep
        return path

    def canonical_path(self, path: str) -> str:
        """Return the absolute, visible path, so that each of the user's files has one spelling."""
        return self.visible_path(os.path.abspath(path))

    def locate(self, path: str, access: Access) -> str:
        """Return the path to give the kernel in place of this one, copying first if needed."""
        if not path.startswith(os.sep):
            path = f"{getcwd()}/{path}"
        path = self.visible_path(path)
        if access is Access.CREATE:
            existing = self.locate(path, Access.READ_NO_FOLLOW)
            if _exists(existing):
                return existing
        if access in _READS:
            located = self._resolve(path, access, is_locked=False)
            if located:
                return located
        with self._locked():
            return self._resolve(path, access, is_locked=True) or path

    def _resolve(self, path: str, access: Access, is_locked: bool) -> str | None:
        """Follow the path one component at a time. Return None if that needs the lock."""
        remaining = _reversed_components(path)
        resolved = ""
        link_count = 0
        while remaining:
            name = remaining.pop()
            if name == os.pardir:
                resolved = resolved.rpartition(os.sep)[0]
                continue
            current = f"{resolved}/{name}"
            goes_up_later = os.pardir in remaining
            if self._is_direct(current, remaining) and not goes_up_later:
                return _join(current, remaining)
            entry = self.root + current
            try:
                target = readlink(entry)
            except OSError as error:
                if error.errno == errno.EINVAL:  # Not a link, so it is the trial's own.
                    resolved = current
                    continue
                if not is_locked:
                    return None  # Another process may be replacing a placeholder with a folder.
                if _add_unlisted_placeholder(self.root + resolved, name):
                    remaining.append(name)
                    continue
                return _join(entry, remaining)
            if target.startswith(PLACEHOLDER_PREFIX):
                real = target.removeprefix(PLACEHOLDER_PREFIX)
                if access in _READS and not goes_up_later:
                    return _join(real, remaining)
                if not is_locked:
                    return None
                if not _copy_up(entry, real, remaining, access):
                    return real
            elif remaining or access in _FOLLOWS_LAST_LINK:
                link_count += 1
                if link_count < MAX_LINKS:
                    if is_locked and self._keeps_links_inside:
                        self._point_inside(entry, target)
                    remaining += _reversed_components(self.visible_path(target))
                    if target.startswith(os.sep):
                        resolved = ""
                    continue
            resolved = current
        return self.root + resolved

    def _point_inside(self, link: str, target: str) -> None:
        """Point the link into the overlay, if its target is an absolute path outside."""
        if target.startswith(os.sep) and self.visible_path(target) == target:
            unlink(link)
            symlink(self.root + target, link)

    def _is_direct(self, path: str, remaining: list[str]) -> bool:
        if path == "/dev":
            return remaining[-1:] != ["shm"]  # People keep data there.
        return path in self._direct or path in ("/proc", "/sys")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        root_fd = os_open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(root_fd, fcntl.LOCK_EX)
            yield
        finally:
            # Closing is not enough, since a child that was forked meanwhile shares the lock.
            fcntl.flock(root_fd, fcntl.LOCK_UN)
            os.close(root_fd)


def _reversed_components(path: str) -> list[str]:
    return [name for name in reversed(path.split(os.sep)) if name not in ("", os.curdir)]


def _join(path: str, remaining: list[str]) -> str:
    return os.sep.join([path, *reversed(remaining)])


def _exists(path: str) -> bool:
    try:
        os_stat(path, follow_symlinks=False)
    except OSError:
        return False
    return True


def _copy_up(placeholder: str, real: str, remaining: list[str], access: Access) -> bool:
    """Replace the placeholder with the trial's own entry, if the access needs one.

    Return False for a special file, such as a pipe or a socket. That holds nothing to lose, so the
    real one is used.
    """
    status = os_stat(real)
    if stat.S_ISDIR(status.st_mode):
        unlink(placeholder)
        _mirror_folder(placeholder, real)
        return True
    if remaining or access is Access.REMOVE:
        return True
    if not stat.S_ISREG(status.st_mode):
        return False
    kept_bytes = status.st_size
    if access is Access.REPLACE:
        kept_bytes = 0
    _copy_file(real, placeholder, kept_bytes)
    chmod(placeholder, stat.S_IMODE(status.st_mode))
    return True


def _mirror_folder(folder: str, real: str) -> None:
    """Create the folder, with a placeholder for each entry of the real one."""
    mkdir(folder)
    try:
        with scandir(real or os.sep) as entries:
            for entry in entries:
                _add_placeholder(entry.path, folder, entry.is_symlink())
    except PermissionError:  # On some clusters, /home cannot be listed.
        symlink(real, f"{folder}/{_UNLISTED}")


def _add_placeholder(real: str, folder: str, is_link: bool) -> None:
    """Link to the real entry from the folder. A user's link is copied as it is."""
    with contextlib.suppress(FileNotFoundError):
        if is_link:
            target = readlink(real)
        else:
            target = PLACEHOLDER_PREFIX + real
        symlink(target, f"{folder}/{os.path.basename(real)}")


def _add_unlisted_placeholder(folder: str, name: str) -> bool:
    """Add the placeholder for an entry of a folder that cannot be listed, and return if it did."""
    marker = f"{folder}/{_UNLISTED}"
    if not _exists(marker):
        return False
    real = f"{readlink(marker)}/{name}"
    if not _exists(real):
        return False
    _add_placeholder(real, folder, stat.S_ISLNK(os_stat(real, follow_symlinks=False).st_mode))
    return True


def _copy_file(real: str, placeholder: str, size_bytes: int) -> None:
    """Replace the placeholder with a copy of the file, or with an empty one if the size is 0."""
    if size_bytes > MAX_COPY_BYTES:
        why = "too large to copy for a trial; open it read-only, or name it with --writable"
        raise PermissionError(errno.EACCES, why, real)
    with open(real if size_bytes else os.devnull, "rb", opener=os_open) as source:
        unlink(placeholder)
        with open(placeholder, "xb", opener=os_open) as copy:
            while chunk := source.read(1 << 20):
                copy.write(chunk)
