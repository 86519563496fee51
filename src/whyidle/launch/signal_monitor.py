"""A process in the job's process group, which tells the launcher which signals it has received.

It writes each signal's number to stdout, and answers a ping after them. It also keeps the job
stopped while the launcher is, and kills the job if the launcher is killed. It runs without
whyidle on its path.
"""

import contextlib
import os
import select
import signal

# The launcher's messages.
PING = b"\0"
STOPPING_WITH_JOB = b"\1"
RUNNING_AGAIN = b"\2"

POLL_PERIOD_S = 0.2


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
    launcher_stopped_with_job = False
    while True:
        select.select([0], [], [], POLL_PERIOD_S)
        # Checked before the pipe, since the launcher writes before it stops.
        launcher_is_stopped = _is_stopped(launcher)
        if select.select([0], [], [], 0)[0]:
            message = os.read(0, 1)
            if not message:  # The launcher has gone.
                os.kill(job, signal.SIGKILL)
                return
            if message == PING:
                os.write(1, PING)
            else:
                launcher_stopped_with_job = message == STOPPING_WITH_JOB
        elif launcher_is_stopped and not _is_stopped(job):
            if launcher_stopped_with_job:
                os.kill(launcher, signal.SIGCONT)
                continue
            os.kill(job, signal.SIGSTOP)
            if not _is_stopped(launcher):  # It was continued meanwhile.
                os.kill(job, signal.SIGCONT)
