"""The launcher's half of a run: its folder, the machine's readings, and how the job ended."""

from __future__ import annotations

import contextlib
import getpass
import os
import socket
import threading
import time
from pathlib import Path

from whyidle import journal, probe
from whyidle.journal import Notes, marks
from whyidle.launch.command import BOOT
from whyidle.launch.run_folder import FINISHED, claim, default_folder, wins
from whyidle.launch.samplers.threads import Samplers
from whyidle.probe import membership

SIBLINGS_WAIT_S = 8
ENDED, GAVE_UP = ".ended", "gave-up"
# Where Slurm, PBS, LSF and Ray put the job's id.
SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "RAY_JOB_ID")


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user id may have no name.
        return None


def _scheduler_id() -> str | None:
    return next(filter(None, map(os.environ.get, SCHEDULER_VARIABLES)), None)


class Recording:
    """Raises OSError if the folder cannot be written. After that, nothing here raises."""

    def __init__(
        self,
        out: Path | None,
        name: str,
        job_key: str | None = None,
        hang_after_s: float = marks.HANG_AFTER_S,
    ) -> None:
        # With no key, only a folder that the user has named on several hosts is shared.
        key = job_key or ("named folder" if out else None)
        job = {"name": name, "job_key": key, "allocation": os.environ.get("SLURM_JOB_ID")}
        self.folder, is_first = claim(out or default_folder(name, job_key), job, bool(job_key))
        self.hang_after_s = hang_after_s
        self._name = "launcher" if is_first else f"launcher-{os.urandom(6).hex()}"
        self._writer = journal.Writer(
            str(self._beside(self._name + journal.SUFFIX)),
            **job,
            hang_after_s=hang_after_s,
            user=_user(),
            scheduler_id=_scheduler_id(),
            pid=os.getpid(),
            host=socket.gethostname(),
            cwd=os.getcwd(),
            unix_s=time.time(),
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        self._samplers, self._lock = Samplers(self.write), threading.Lock()
        self.trouble: str | None = None

    def _beside(self, name: str) -> Path:
        return self.folder / journal.FOLDER / name

    def job_environment(self, profile_after: int = 0) -> dict[str, str]:
        """Return the environment in which a job records into this run."""
        inherited = os.environ.get("PYTHONPATH")
        return {
            **os.environ,
            "PYTHONPATH": BOOT + os.pathsep + inherited if inherited else BOOT,
            probe.FOLDER_VARIABLE: str(self.folder.absolute()),
            probe.HANG_VARIABLE: str(self.hang_after_s),
            probe.PROFILE_VARIABLE: str(profile_after),
            membership.VARIABLE: membership.describe(self._beside(self._name + ENDED).absolute()),
        }

    def sample(self, pid: int, command: list[str]) -> None:
        if not wins(self._beside(journal.of_this_host(journal.SAMPLER))):
            return
        self._samplers.follow_a_job(pid, self._beside(journal.of_this_host(journal.TASKS)), command)

    def note(self, name: str, /, **fields: object) -> None:
        self.write([(name, fields)])

    def finish(self, returncode: int | None) -> None:
        """Afterwards, `trouble` says why the recording is not whole, if it is not."""
        ended_unix_s = time.time()
        self._samplers.stop()
        try:
            ending = threading.Thread(
                target=self._end, args=(ended_unix_s, returncode), daemon=True
            )
            ending.start()
        except RuntimeError:  # Python is exiting, and starts no more threads.
            self._end(ended_unix_s, returncode)
            return
        ending.join(journal.STALLED_DISK_S)
        if ending.is_alive():
            self.trouble = "it does not answer"

    def _end(self, unix_s: float, returncode: int | None) -> None:
        self.note("exit", unix_s=unix_s, returncode=returncode)
        with contextlib.suppress(OSError):
            self._writer.publish()
        wins(self._beside(self._name + ENDED))

    def should_report(self) -> bool:
        """The last launcher to end does. In case one never ends, so does one that gives up."""
        deadline = time.monotonic() + SIBLINGS_WAIT_S
        while self._others_are_running():
            if time.monotonic() > deadline:
                return wins(self._beside(f"{GAVE_UP}-{len(self._launchers(ENDED))}"))
            time.sleep(0.1)
        return wins(self._beside(FINISHED)) or not self._beside(FINISHED).exists()

    def is_superseded(self, status: str) -> bool:
        """A report on a job that still runs must not replace the final one."""
        return status == "running" and self._beside(FINISHED).exists() and self._has_siblings()

    def _has_siblings(self) -> bool:
        return len(self._launchers(journal.SUFFIX)) > 1

    def _others_are_running(self) -> bool:
        return bool(self._launchers(journal.SUFFIX) - self._launchers(ENDED) - {self._name})

    def _launchers(self, suffix: str) -> set[str]:
        return {path.stem for path in self._beside("").glob(journal.LAUNCHERS + suffix)}

    def discard(self) -> None:
        """Free the folder of a job that could not be started."""
        with contextlib.suppress(OSError):
            self._beside(self._name + journal.SUFFIX).unlink()
            (self.folder / journal.FOLDER).rmdir()
            self.folder.rmdir()

    def write(self, notes: Notes) -> None:
        with self._lock:
            try:
                self._writer.append(journal.notes(notes))
                self.trouble = None
            except OSError as error:
                self.trouble = error.strerror  # The job's probe meets the same disk, and warns.
