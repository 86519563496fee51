"""The launcher's side of `--steps` and `--duration`: it ends the job as Ctrl+C would."""

from __future__ import annotations

import math
import signal
import threading
import time
from collections.abc import Callable

from whyidle import journal
from whyidle.journal import limit_files
from whyidle.launch.job_processes import JobProcesses, alive, send
from whyidle.launch.limit import Limit
from whyidle.launch.recording import Recording
from whyidle.launch.run_folder import create_exclusively
from whyidle.model.gaps import Gap, GapId
from whyidle.probe.writer import warn
from whyidle.units import count, duration

POLL_PERIOD_S = 0.05
NO_STEP_NOTICE_S = 60  # A policy: most jobs have taken a step by then.

# Policies. After SIGINT, a job may take this long to save a checkpoint and end,
SAVING_S = 60
# but not if it still takes steps, two of them or more, after this long.
STEPPING_S = 5
ONE_STEPS_SIGNS_S = 1  # Ranks announce the same step within this time of each other.
AFTER_SIGTERM_S = 5
HELPERS_S = 3  # For helpers to notice that the job has ended.


class LimitWatcher:
    """Waits on a thread for the limit, and then ends the job's processes."""

    def __init__(self, limit: Limit, recording: Recording, pid: int) -> None:
        self._limit = limit
        self._recording = recording
        self._folder = recording.folder / journal.FOLDER
        self._ending_file = limit_files.ENDING.format(pid=pid)
        self._processes = JobProcesses(pid)
        self._job_has_ended = threading.Event()
        self._has_interrupted = False
        self._has_looked_for_a_step = False
        self._thread = threading.Thread(target=self._watch_safely, daemon=True)
        self._thread.start()

    def exit_status(self, returncode: int) -> int:
        """Wait for the rest of a job that has ended. Return 0 if the limit is what ended it."""
        self._job_has_ended.set()
        self._thread.join()
        # Another node's launcher may have been quicker, and its ranks' end then ends ours.
        if not (self._has_interrupted or self._exists(limit_files.INTERRUPTED)):
            return returncode
        has_raised = self._exists(limit_files.FAILED)
        if returncode == 1 and has_raised:
            return returncode
        # It had failed by itself, and a thread or an exit handler kept it alive.
        if self._exists(self._ending_file) and (returncode > 0 or has_raised):
            return returncode
        return 0

    def _watch_safely(self) -> None:
        try:
            reason = self._wait_for_the_limit()
            if reason:
                self._end_the_job(reason)
        except Exception as error:  # noqa: BLE001  (No traceback of ours in the job's output.)
            warn(f"could not end the job ({type(error).__name__}: {error}); press Ctrl+C")

    def _wait_for_the_limit(self) -> str | None:
        """Return the words for what was reached, or None if the job ends first."""
        limit = self._limit
        started_s = time.monotonic()
        first_step_s = None
        while not self._job_has_ended.wait(POLL_PERIOD_S):
            if self._exists(limit_files.REACHED):
                return self._reached_by_another()
            now_s = time.monotonic()
            if not limit.duration_s:
                self._warn_of_no_step(now_s - started_s)
            elif first_step_s is not None:
                if now_s - first_step_s >= limit.duration_s:
                    return f"after {duration(limit.duration_s)} of steps"
            elif self._exists(limit_files.STEPPED):
                first_step_s = now_s
            elif now_s - started_s >= limit.first_step_timeout_s:
                return f"after {duration(limit.first_step_timeout_s)} with no step"
        return None

    def _warn_of_no_step(self, waited_s: float) -> None:
        """Say once that nothing is counted. The job is left to run, since it may yet train."""
        if waited_s < NO_STEP_NOTICE_S or self._has_looked_for_a_step:
            return
        self._has_looked_for_a_step = True
        if not self._exists(limit_files.STEPPED):
            warn(
                f"no step was counted in {duration(waited_s)}. --steps waits for steps of PyTorch, "
                "however long; --duration also ends a job that takes none."
            )

    def _reached_by_another(self) -> str:
        """Return the words for a limit that the job, or another node's launcher, has reached."""
        if self._limit.steps and not self._exists(limit_files.INTERRUPTED):
            return f"after {count(self._limit.steps, 'step')}"
        return "along with its other nodes or tasks"

    def _end_the_job(self, reason: str) -> None:
        foreground = self._processes.in_the_foreground()
        if not foreground:
            return
        warn(f"ending the job {reason}, as Ctrl+C would.")
        self._has_interrupted = True
        if create_exclusively(self._folder / limit_files.INTERRUPTED):
            gap = Gap(GapId.REST_OF_JOB, "the rest of the job", f"whyidle ended it {reason}.")
            self._recording.write([gap.as_note()])
        create_exclusively(self._folder / limit_files.REACHED)
        send(foreground, signal.SIGINT)
        complaint = self._wait_for_an_end(lambda: not alive(foreground))
        if complaint:
            warn(f"the job {complaint}; sending SIGTERM.")
        elif self._all_end_within(HELPERS_S):
            return
        else:
            warn("the job left processes running; sending them SIGTERM.")
        send(self._processes.find(), signal.SIGTERM)
        if not self._all_end_within(AFTER_SIGTERM_S):
            warn(f"the job is still running {AFTER_SIGTERM_S} s after SIGTERM; sending SIGKILL.")
            send(self._processes.find(), signal.SIGKILL)
            self._all_end_within(AFTER_SIGTERM_S)

    def _wait_for_an_end(self, has_ended: Callable[[], bool]) -> str | None:
        """Return None once the job has ended, or else what it does instead."""
        started_s = time.monotonic()
        stepped_ns = self._stepped_ns()
        first_sign_s = math.inf
        while not has_ended():
            time.sleep(POLL_PERIOD_S)
            waited_s = time.monotonic() - started_s
            if waited_s >= SAVING_S:
                return f"has not ended {SAVING_S} s after the interrupt"
            before_ns = stepped_ns
            stepped_ns = self._stepped_ns()
            # A job may finish the step under way, however long it is, before it saves.
            if stepped_ns != before_ns and waited_s >= STEPPING_S:
                first_sign_s = min(first_sign_s, waited_s)
                if waited_s - first_sign_s >= ONE_STEPS_SIGNS_S:
                    return "goes on taking steps after the interrupt"
        return None

    def _all_end_within(self, time_s: float) -> bool:
        deadline_s = time.monotonic() + time_s
        while self._processes.find():
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(POLL_PERIOD_S)
        return True

    def _exists(self, name: str) -> bool:
        return self._modified_ns(name) is not None

    def _stepped_ns(self) -> int | None:
        return self._modified_ns(limit_files.STEPPED)

    def _modified_ns(self, name: str) -> int | None:
        try:
            return (self._folder / name).stat().st_mtime_ns
        except OSError:
            return None
