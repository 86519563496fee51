"""The process that stands beside the job, and tells the launcher which signals it has had.

It writes the number of each, and answers a ping after them. It also keeps the job stopped while
the launcher is, and kills it if the launcher is killed. It runs without whyidle on its path.
"""

import contextlib
import os
import select
import signal

PING, FOLLOWS_THE_JOB, RUNS_AGAIN = b"\0", b"\1", b"\2"
LOOK_EVERY_S = 0.2


def _is_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].startswith(b"T")
    return False


def serve(launcher: int, job: int) -> None:
    """Run until the launcher has gone. All signals are blocked on entry, so none is missed."""
    os.set_blocking(1, False)
    signal.set_wakeup_fd(1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    launcher_follows = False
    while True:
        select.select([0], [], [], LOOK_EVERY_S)
        is_stopped = _is_stopped(launcher)  # First, since the launcher writes before it stops.
        if select.select([0], [], [], 0)[0]:
            message = os.read(0, 1)
            if not message:
                os.kill(job, signal.SIGKILL)
                return
            if message == PING:
                os.write(1, PING)
            else:
                launcher_follows = message == FOLLOWS_THE_JOB
        elif is_stopped and not _is_stopped(job):
            if launcher_follows:
                os.kill(launcher, signal.SIGCONT)
                continue
            os.kill(job, signal.SIGSTOP)
            if not _is_stopped(launcher):  # It was continued meanwhile.
                os.kill(job, signal.SIGCONT)
