"""Runs a job as the shell would have."""

from __future__ import annotations

import subprocess

from whyidle.launch.command import job_environment
from whyidle.launch.recording import Recording
from whyidle.launch.signals import Relay, signals_blocked


class CannotStartError(Exception):
    def __init__(self, program: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        super().__init__(f"{program}: {'command not found' if missing else error.strerror}")
        self.exit_code = 127 if missing else 126


def run_job(
    command: list[str], recording: Recording | None, relay: Relay, profile_after: int = 0
) -> int:
    """Wait for the job, for as long as it takes. A negative result is the signal that ended it."""
    environment = None
    if recording:
        environment = job_environment(recording.folder, recording.hang_after_s, profile_after)
    try:
        # Open descriptors are the job's too: `--data <(zcat train.gz)` arrives as one.
        job = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        if recording:
            recording.discard()
        raise CannotStartError(command[0], error) from None
    with relay.passing_to(job, command):
        if recording:
            with signals_blocked():
                recording.sample(job.pid, command)
        returncode = job.wait()
    if recording:
        recording.finish(returncode)
    return returncode
