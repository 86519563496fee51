"""Runs a job as the shell would have."""

from __future__ import annotations

import signal
import subprocess

from whyidle.errors import WhyidleError
from whyidle.launch.recording import Recording
from whyidle.launch.signals import Relay, Supervisor
from whyidle.probe.writer import warn


class CannotStartError(WhyidleError):
    """The job's program could not be run. The exit codes are those that a shell gives."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        super().__init__(f"{program}: {'command not found' if missing else error.strerror}")
        self.exit_code = 127 if missing else 126


def run_job(
    command: list[str], recording: Recording | None, relay: Relay, profile_after: int = 0
) -> int:
    """Wait for the job, for as long as it takes. A negative result is the signal that ended it."""
    environment = recording.job_environment(profile_after) if recording else None
    try:
        # Open descriptors are the job's too: `--data <(zcat train.gz)` arrives as one.
        job = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=relay.prepare_the_job
        )
    except OSError as error:
        if recording:
            recording.discard()
        raise CannotStartError(command[0], error) from None
    try:
        supervisor = Supervisor(job.pid, command)
        if recording:
            recording.sample(job.pid, command)
        job.returncode = supervisor.wait()
    except Exception as error:  # noqa: BLE001  (If the launcher ended, the job would be killed.)
        warn(f"signals to whyidle now end the job ({type(error).__name__}: {error})")
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        job.wait()
    if recording:
        recording.finish(job.returncode)
    return job.returncode
