"""Notices a loader's worker that reads through a file which the trainer opened.

Forked workers share that file's offset. They may collide too rarely for a trial to see it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator

from whyidle.journal import is_still_open
from whyidle.probe.trial.plan import log_event

_inherited: dict[int, os.stat_result] = {}  # The files that can be read, by descriptor.


def remember_inherited_files() -> None:
    """List the regular files that are open for reading, in a child that has just been forked."""
    _inherited.clear()
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                status = os.fstat(fd)
                is_readable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
                if is_readable and stat.S_ISREG(status.st_mode):
                    _inherited[fd] = status


@contextlib.contextmanager
def watch_offsets(dataset_kind: str) -> Iterator[None]:
    """Log each inherited file whose offset moves while a data set of this kind is read."""
    offsets_before = {fd: _offset(fd) for fd in _inherited}
    yield
    for fd, offset in offsets_before.items():
        has_moved = _offset(fd) != offset and is_still_open(fd, _inherited[fd])
        # A file that has grown is a log, and it is the trainer that moves its offset.
        if has_moved and os.fstat(fd).st_size == _inherited[fd].st_size:
            name = os.path.basename(os.path.realpath(f"/dev/fd/{fd}"))
            log_event("shared_file", kind=dataset_kind, name=name)


def _offset(fd: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.lseek(fd, 0, os.SEEK_CUR)
    return None
