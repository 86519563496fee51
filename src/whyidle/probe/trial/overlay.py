"""A copy-on-write view of the whole file system, made of symbolic links.

Under `root`, each entry is either the trial's own, or a stand-in: a link to the real entry. A
folder becomes the trial's own, and is filled with stand-ins, when something in it is to change.
So deleting or renaming touches only a link, and native code can use the same tree.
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

STAND_IN = "/././."  # How a stand-in's target begins.
LARGEST_COPY_BYTES = 1 << 30
MOST_LINKS = 40
_UNLISTED = ".whyidle-unlisted"  # Names the real folder, if that cannot be listed.


class Access(enum.Enum):
    READ = enum.auto()
    LOOK = enum.auto()  # The same, without following a last link.
    CREATE = enum.auto()  # The call fails if there is an entry.
    REMOVE = enum.auto()  # Or rename.
    REPLACE = enum.auto()
    MODIFY = enum.auto()


class Overlay:
    def __init__(
        self,
        root: str,
        aliases: dict[str, str],
        direct: list[str],
        keeps_links_inside: bool = False,
    ) -> None:
        """Each alias is a link to a folder under `root`. `direct` paths are really written to.

        With `keeps_links_inside`, the user's links that a write passes are turned to lead into
        the view, so that native code finds the write by the same path.
        """
        self._keeps_links_inside = keeps_links_inside
        self.root, self._direct = root, frozenset(direct)
        self._prefixes = {root: "", **aliases}

    def begin(self) -> None:
        _fill(self.root, "")

    def seen_as(self, path: str) -> str:
        for prefix, real in self._prefixes.items():
            if path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", os.sep):
                return real + path[len(prefix) :] or os.sep
        return path

    def plain(self, path: str) -> str:
        """One spelling for each of the user's files."""
        return self.seen_as(os.path.abspath(path))

    def locate(self, path: str, access: Access) -> str:
        """The path to give the system in place of this one."""
        path = self.seen_as(path if path.startswith(os.sep) else f"{getcwd()}/{path}")
        if access is Access.CREATE and _exists(found := self.locate(path, Access.LOOK)):
            return found
        if access in (Access.READ, Access.LOOK) and (seen := self._walk(path, access, False)):
            return seen
        with self._locked():
            return self._walk(path, access, True) or path

    def _walk(self, path: str, access: Access, is_locked: bool) -> str | None:
        """None if it takes the lock to tell."""
        reads = access in (Access.READ, Access.LOOK)
        follows = access in (Access.READ, Access.REPLACE, Access.MODIFY)
        ahead, at, links = _names(path), "", 0
        while ahead:
            name = ahead.pop()
            if name == os.pardir:
                at = at.rpartition(os.sep)[0]
                continue
            here, goes_back = f"{at}/{name}", os.pardir in ahead
            if self._is_direct(here, ahead) and not goes_back:
                return _joined(here, ahead)
            try:
                target = readlink(self.root + here)
            except OSError as error:
                if error.errno == errno.EINVAL:  # It is the trial's own.
                    at = here
                    continue
                if is_locked and _stand_in_on_demand(self.root + at, name):
                    ahead.append(name)
                    continue
                # Another process may be about to put a folder in a stand-in's place.
                return _joined(self.root + here, ahead) if is_locked else None
            if not target.startswith(STAND_IN):
                if (ahead or follows) and (links := links + 1) < MOST_LINKS:
                    leaves_the_view = target.startswith(os.sep) and self.seen_as(target) == target
                    if leaves_the_view and is_locked and self._keeps_links_inside:
                        unlink(self.root + here)
                        symlink(self.root + target, self.root + here)
                    ahead += _names(self.seen_as(target))
                    at = "" if target.startswith(os.sep) else at
                    continue
            elif reads and not goes_back:
                return _joined(target.removeprefix(STAND_IN), ahead)
            elif not is_locked:
                return None
            elif real := _take_over(self.root + here, target.removeprefix(STAND_IN), ahead, access):
                return real
            at = here
        return self.root + at

    def _is_direct(self, path: str, ahead: list[str]) -> bool:
        if path == "/dev":
            return ahead[-1:] != ["shm"]  # People keep data there.
        return path in self._direct or path in ("/proc", "/sys")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os_open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.
            os.close(folder)


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split(os.sep)) if name not in ("", os.curdir)]


def _joined(path: str, ahead: list[str]) -> str:
    return os.sep.join([path, *reversed(ahead)])


def _exists(path: str) -> bool:
    try:
        os_stat(path, follow_symlinks=False)
    except OSError:
        return False
    return True


def _take_over(link: str, real: str, ahead: list[str], access: Access) -> str | None:
    """Make a stand-in the trial's own, as far as is needed. Returns the real path if it will do."""
    found = os_stat(real)
    if stat.S_ISDIR(found.st_mode):
        unlink(link)
        _fill(link, real)
    elif ahead or access is Access.REMOVE:
        pass
    elif not stat.S_ISREG(found.st_mode):
        return real  # A pipe or a socket holds nothing to lose.
    else:
        _copy(real, link, 0 if access is Access.REPLACE else found.st_size)
        chmod(link, stat.S_IMODE(found.st_mode))
    return None


def _fill(folder: str, real: str) -> None:
    mkdir(folder)
    try:
        with scandir(real or os.sep) as entries:
            for entry in entries:
                _stand_in(entry.path, folder, entry.is_symlink())
    except PermissionError:  # As /home is on some clusters.
        symlink(real, f"{folder}/{_UNLISTED}")


def _stand_in(real: str, folder: str, is_a_link: bool) -> None:
    with contextlib.suppress(FileNotFoundError):
        target = readlink(real) if is_a_link else STAND_IN + real
        symlink(target, f"{folder}/{os.path.basename(real)}")


def _stand_in_on_demand(folder: str, name: str) -> bool:
    marker = f"{folder}/{_UNLISTED}"
    if not _exists(marker) or not _exists(real := f"{readlink(marker)}/{name}"):
        return False
    _stand_in(real, folder, stat.S_ISLNK(os_stat(real, follow_symlinks=False).st_mode))
    return True


def _copy(real: str, link: str, size_bytes: int) -> None:
    if size_bytes > LARGEST_COPY_BYTES:
        why = "too large to copy for a trial; open it read-only, or name it with --writable"
        raise PermissionError(errno.EACCES, why, real)
    with open(real if size_bytes else os.devnull, "rb", opener=os_open) as source:
        unlink(link)
        with open(link, "xb", opener=os_open) as target:
            while chunk := source.read(1 << 20):
                target.write(chunk)
