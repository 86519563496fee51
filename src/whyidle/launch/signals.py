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
WITNESS_START_S = 5.0

# Writes a zero once it is ready, then the number of each signal. It ends with the launcher.
_WITNESS = """
import os, signal, sys
relayed = [int(number) for number in sys.argv[1].split()]
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in relayed: signal.signal(number, lambda *_: None)
os.write(1, bytes(1))
signal.pthread_sigmask(signal.SIG_UNBLOCK, relayed)
os.read(0, 1)
"""


class Relay:
    def __init__(self) -> None:
        # What was ignored, as under nohup, stays ignored for the job to inherit.
        self._numbers = [n for n in RELAYED if signal.getsignal(n) != signal.SIG_IGN]
        self._received: queue.SimpleQueue[tuple[int, float]] = queue.SimpleQueue()
        self._witnessed_s: dict[int, float] = {}
        self._witness_is_ready = threading.Event()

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
        # The witness, and threads, start with the signals blocked: one must not die of them, and
        # the others must leave them to the main thread.
        with signals_blocked():
            # With the job's words in its command line, `pkill -f train.py` finds it too.
            numbers = " ".join(str(int(number)) for number in self._numbers)
            witness = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS, numbers, *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            listener = threading.Thread(target=self._listen, args=(witness,), daemon=True)
            listener.start()
            threading.Thread(target=self._forward, args=(job,), daemon=True).start()
        with witness:
            try:
                yield
            finally:
                witness.kill()
                listener.join()

    def _listen(self, witness: subprocess.Popen[bytes]) -> None:
        while witness.stdout and (byte := os.read(witness.stdout.fileno(), 1)):
            self._witnessed_s[byte[0]] = time.monotonic()
            self._witness_is_ready.set()
        self._witness_is_ready.set()

    def _forward(self, job: subprocess.Popen[bytes]) -> None:
        self._witness_is_ready.wait(WITNESS_START_S)
        ready_s = time.monotonic()
        while True:
            number, received_s = self._received.get()
            time.sleep(max(max(received_s, ready_s) + SAME_SIGNAL_S - time.monotonic(), 0))
            everyone_got_it = self._witnessed_s.get(number, -1.0) >= received_s - SAME_SIGNAL_S
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if job.returncode is None and (
                    not everyone_got_it or os.getpgid(job.pid) != os.getpgrp()
                ):
                    os.kill(job.pid, number)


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
