"""Makes a signal to the launcher do what it would do to the bare job.

The job shares the launcher's process group, so that it keeps the terminal. Ctrl+C, a scheduler
or `pkill` therefore signal both, while `kill PID` signals the launcher alone, and the signal
itself does not tell which happened. A third process, the witness, does: if it got the signal too,
so did the job. It also passes on SIGSTOP and SIGKILL, which the launcher cannot catch.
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
from pathlib import Path

from whyidle.launch import linux, signal_monitor

RELAYED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
# Schedulers signal a job's processes one by one.
SAME_SIGNAL_S = 0.2
WITNESS_ANSWER_S = 5.0

_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_SENT_BY_KILL = 0  # SI_USER


class Relay:
    """Holds back every signal from its creation on, so that the launcher outlives them.

    Signals are blocked and not handled: what was ignored, as under nohup, stays so for the job.
    Create it before any thread, since threads inherit the block.
    """

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        # Where SIGCHLD is ignored, the job's exit status would be lost.
        self._on_child = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._pid = os.getpid()

    def prepare_the_job(self) -> None:
        """Give the job, between fork and exec, the signal state that the launcher was given."""
        linux.die_with_parent(self._pid)
        signal.signal(signal.SIGCHLD, self._on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)


class Supervisor:
    """Passes signals on to a job until it ends, and stops the launcher while the job is stopped."""

    def __init__(self, pid: int, command: list[str]) -> None:
        self._pid = pid
        self._witness = _Witness(pid, command)
        self._received: queue.SimpleQueue[tuple[int | None, float]] = queue.SimpleQueue()
        self._stopped_by: int | None = None
        self._continued_s = 0.0
        self._has_ended = False
        self._lock = threading.Lock()  # No signal may go to a pid that was given up.

    def wait(self) -> int:
        """Return the job's exit status, or minus the signal that ended it."""
        threading.Thread(target=self._keep_forwarding, daemon=True).start()
        while True:
            number = _next_signal(not_from=(self._pid, os.getpid(), self._witness.pid))
            with self._lock:
                returncode = self._poll()
            if returncode is not None:
                self._witness.end()
                return returncode
            if number == signal.SIGCONT and self._stopped_by:
                # At once, since by later the job may have been stopped anew.
                self._stopped_by = None
                self._continued_s = time.monotonic()
                self._send(number)
                self._witness.resume()
                number = None
            self._received.put((number, time.monotonic()))

    def _poll(self) -> int | None:
        while True:
            pid, status = os.waitpid(self._pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                return None
            if os.WIFSTOPPED(status):
                self._stopped_by = os.WSTOPSIG(status)
            elif os.WIFCONTINUED(status):
                self._stopped_by = None
            else:
                self._has_ended = True
                return os.waitstatus_to_exitcode(status)

    def _keep_forwarding(self) -> None:
        while True:
            number, received_s = self._received.get()
            stop = self._stopped_by
            time.sleep(max(received_s + SAME_SIGNAL_S - time.monotonic(), 0))
            self._witness.listen()
            if number in _STOPS and received_s < self._continued_s:
                number = None  # As the kernel would, SIGCONT has discarded it.
            if number and not (self._witness.got(number, received_s) and self._shares_our_group()):
                self._send(number)
            # Only if it has stayed so: stopping would discard a SIGCONT that is on its way.
            if stop and stop == self._stopped_by and self._received.empty() and not self._has_ended:
                with self._witness.expecting_a_stop():
                    _stop_ourselves(stop)

    def _shares_our_group(self) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return os.getpgid(self._pid) == os.getpgrp()
        return False

    def _send(self, number: int) -> None:
        with self._lock, contextlib.suppress(PermissionError):
            if not self._has_ended:
                os.kill(self._pid, number)


def _next_signal(not_from: tuple[int | None, ...]) -> int | None:
    """Wait for a signal. Return None if it only concerns the launcher and its children."""
    if sys.platform != "linux":  # No sender is known.
        number = signal.sigwait(RELAYED)
        return None if number in (signal.SIGCHLD, signal.SIGPIPE) else number
    info = signal.sigwaitinfo(RELAYED)
    is_about_a_child = info.si_signo == signal.SIGCHLD and info.si_code != _SENT_BY_KILL
    return None if is_about_a_child or info.si_pid in not_from else info.si_signo


def _stop_ourselves(number: int) -> None:
    """Return once continued. A shell learns from this that its job has stopped."""
    if number == signal.SIGSTOP or signal.getsignal(number) == signal.SIG_IGN:
        signal.raise_signal(signal.SIGSTOP)
        return
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


class _Witness:
    """The launcher's side of `signal_monitor.py`. If it cannot start, each signal is passed on."""

    def __init__(self, job_pid: int, command: list[str]) -> None:
        self._got_s: dict[int, float] = {}
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            source = Path(signal_monitor.__file__).read_text(encoding="utf-8")
            # With the job's words and not our name in its command line, `pkill -f train.py`
            # finds it as it finds the job, and `pkill -f whyidle` does not.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", "import os; exec(os.environ['CODE'])", *command],
                env={**os.environ, "CODE": f"{source}\nserve({os.getpid()}, {job_pid})"},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        self.pid = self._process.pid if self._process else None

    def listen(self) -> None:
        """Learn which signals the witness has had since it was last asked."""
        self._tell(signal_monitor.PING)
        output = self._process and self._process.stdout
        while output and select.select([output], [], [], WITNESS_ANSWER_S)[0]:
            byte = output.read(1)
            if byte in (signal_monitor.PING, b""):
                break
            self._got_s[byte[0]] = time.monotonic()

    def got(self, number: int, since_s: float) -> bool:
        return self._got_s.get(number, -1.0) >= since_s

    @contextlib.contextmanager
    def expecting_a_stop(self) -> Iterator[None]:
        """Say that the launcher is about to stop only because the job has."""
        self._tell(signal_monitor.FOLLOWS_THE_JOB)
        yield
        self._tell(signal_monitor.RUNS_AGAIN)

    def resume(self) -> None:
        """Continue it, in case the whole group was stopped."""
        if self._process:
            self._process.send_signal(signal.SIGCONT)

    def end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _tell(self, message: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(message)


def exit_as(returncode: int) -> int:
    """Die of the signal that the job died of, since shells and schedulers tell the two apart."""
    if returncode >= 0:
        return returncode
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the job's.
    if -returncode != signal.SIGKILL:
        signal.signal(-returncode, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-returncode])
    signal.raise_signal(-returncode)
    return 128 - returncode
