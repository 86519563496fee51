"""Makes sure that a signal meant for the job reaches it exactly once.

The job shares the launcher's process group, so that it keeps the terminal. Ctrl+C, a scheduler
or `pkill` therefore signal both, while `kill PID` signals the launcher alone, and the signal
itself does not tell which happened. A third, idle process does: if it got the signal too, so did
the job.
"""

from __future__ import annotations

import contextlib
import os
import queue
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

RELAYED = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTERM,
)
# Schedulers signal a job's processes one by one.
SAME_SIGNAL_S = 0.2
WITNESS_ANSWER_S = 5.0

# Writes the number of each signal that it gets, and echoes its input. It ends with the launcher.
_WITNESS = """
import os, signal, sys
relayed = [int(number) for number in sys.argv[1].split()]
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in relayed: signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_UNBLOCK, relayed)
while os.write(1, os.read(0, 1)): pass
"""
_PING = b"\0"


class Relay:
    def __init__(self) -> None:
        # What was ignored, as under nohup, stays ignored for the job to inherit.
        self._numbers = [n for n in RELAYED if signal.getsignal(n) != signal.SIG_IGN]
        self._received: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Outlive the signals, so as to report on the job."""
        handlers = {number: signal.signal(number, self._catch) for number in self._numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _catch(self, number: int, _frame: object) -> None:
        self._received.put((number, time.monotonic()))

    @contextlib.contextmanager
    def passing_to(self, job: subprocess.Popen[bytes], command: list[str]) -> Iterator[None]:
        witness = None
        # Both start with the signals blocked: the witness must not die of one before it is
        # ready, and the thread must leave them to the main thread.
        with signals_blocked():
            numbers = " ".join(str(int(number)) for number in self._numbers)
            with contextlib.suppress(OSError):  # Without a witness, every signal is passed on.
                # With the job's words in its command line, `pkill -f train.py` finds it too.
                witness = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _WITNESS, numbers, *command],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            threading.Thread(target=self._forward, args=(job, witness), daemon=True).start()
        try:
            yield
        finally:
            if witness:
                witness.kill()
                witness.wait()

    def _forward(
        self, job: subprocess.Popen[bytes], witness: subprocess.Popen[bytes] | None
    ) -> None:
        witnessed_s: dict[int, float] = {}
        while True:
            number, received_s = self._received.get()
            time.sleep(max(received_s + SAME_SIGNAL_S - time.monotonic(), 0))
            witnessed_s.update(dict.fromkeys(_question(witness), time.monotonic()))
            everyone_got_it = witnessed_s.get(number, -1.0) >= received_s
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if job.returncode is None and (
                    not everyone_got_it or os.getpgid(job.pid) != os.getpgrp()
                ):
                    os.kill(job.pid, number)


def _question(witness: subprocess.Popen[bytes] | None) -> bytes:
    """The signals that the witness has had since it was last asked. They come before its echo."""
    heard = b""
    if witness and witness.stdin and witness.stdout:
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(_PING)
            while select.select([witness.stdout], [], [], WITNESS_ANSWER_S)[0]:
                byte = witness.stdout.read(1)
                if byte in (_PING, b""):
                    break
                heard += byte
    return heard


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_as(returncode: int) -> int:
    """Die of the signal that the job died of, since shells and schedulers tell the two apart."""
    if returncode >= 0:
        return returncode
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the job's.
    if -returncode != signal.SIGKILL:
        signal.signal(-returncode, signal.SIG_DFL)
    os.kill(os.getpid(), -returncode)
    return 128 - returncode
