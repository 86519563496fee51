"""Runs a job as the shell would have."""

from __future__ import annotations

import signal
import subprocess

from whyidle.errors import WhyidleError
from whyidle.launch.limit import Limit
from whyidle.launch.recording import Recording
from whyidle.launch.signals import SignalBlock, Supervisor
from whyidle.probe.writer import warn


class CannotStartError(WhyidleError):
    """The job's program could not be run. The exit codes are those that a shell gives."""

    def __init__(self, program: str, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):
            super().__init__(f"{program}: command not found")
            self.exit_code = 127
        else:
            super().__init__(f"{program}: {error.strerror}")
            self.exit_code = 126


def run_job(
    command: list[str],
    recording: Recording | None,
    signal_block: SignalBlock,
    profile_after: int = 0,
    limit: Limit | None = None,
) -> int:
    """Run the job to its end. Return its exit status, or minus the signal that ended it.

    If the limit ends it, that is a success.
    """
    environment = None
    step_limit = None
    if limit:
        step_limit = limit.steps or 0
        signal_block.let_sigint_through()
    if recording:
        environment = recording.job_environment(profile_after, step_limit)
    try:
        # Open descriptors are the job's too: `--data <(zcat train.gz)` arrives as one.
        job = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=signal_block.restore_in_job
        )
    except OSError as error:
        if recording:
            recording.discard()
        raise CannotStartError(command[0], error) from None
    watcher = None
    try:
        supervisor = Supervisor(job.pid, command)
        if recording:
            recording.sample(job.pid, command)
            if limit:
                from whyidle.launch.limit_watcher import LimitWatcher  # It loads psutil.

                watcher = LimitWatcher(limit, recording, job.pid)
        job.returncode = supervisor.wait()
    except Exception as error:  # noqa: BLE001  (If the launcher ended, the job would be killed.)
        warn(f"signals to whyidle now end the job ({type(error).__name__}: {error})")
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        job.wait()
    returncode = job.returncode
    if watcher:
        returncode = watcher.exit_status(returncode)
    if recording:
        recording.finish(returncode)
    return returncode
