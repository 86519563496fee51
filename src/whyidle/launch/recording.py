"""The launcher's half of a run: its folder, the machine's readings, and how the job ended."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from whyidle import journal, marks
from whyidle.journal import Notes
from whyidle.launch.folder import FINISHED, claim, default_folder, wins

# Short jobs need enough samples, and long ones small files.
EARLY_PERIOD_S = 0.2
LATE_PERIOD_S = 1.0
EARLY_FOR_S = 60
STUCK_SAMPLER_S = 0.5
SIBLINGS_WAIT_S = 8
ENDED, GAVE_UP = ".ended", "gave-up"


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
            pid=os.getpid(),
            host=socket.gethostname(),
            cwd=os.getcwd(),
            unix_s=time.time(),
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        self._stopping = threading.Event()
        self._samplers: list[threading.Thread] = []

    def _beside(self, name: str) -> Path:
        return self.folder / journal.FOLDER / name

    def sample(self, pid: int, command: list[str]) -> None:
        if not wins(self._beside(journal.of_this_host(journal.SAMPLER))):
            return
        tasks = self._beside(journal.of_this_host(journal.TASKS))
        # A thread each: a driver call can hang, and must take nothing else with it.
        for what, source in (
            ("GPU readings", _gpus),
            ("host readings", lambda: _host(pid, tasks)),
            ("the run's conditions", lambda: _conditions(command)),
        ):
            sampler = threading.Thread(target=self._guard, args=(what, source), daemon=True)
            sampler.start()
            self._samplers.append(sampler)

    def note(self, name: str, /, **fields: object) -> None:
        self._write([(name, fields)])

    def finish(self, returncode: int | None) -> None:
        self._write([("exit", {"unix_s": time.time(), "returncode": returncode})])
        self._stopping.set()
        for sampler in self._samplers:
            sampler.join(STUCK_SAMPLER_S)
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

    def _guard(self, what: str, source: Callable[[], Iterator[Notes]]) -> None:
        try:
            self._record(source)
        except Exception as error:  # noqa: BLE001  (No traceback of ours in the job's output.)
            self._write([("gap", {"what": what, "why": f"{type(error).__name__}: {error}"})])

    def _record(self, source: Callable[[], Iterator[Notes]]) -> None:
        started_s, period_s = time.monotonic(), EARLY_PERIOD_S
        for notes in source():
            stamp = {"unix_s": round(time.time(), 3), "period_s": period_s}
            self._write([(name, {**stamp, **fields}) for name, fields in notes])
            if time.monotonic() - started_s > EARLY_FOR_S:
                period_s = LATE_PERIOD_S
            if self._stopping.wait(period_s):
                return

    def _write(self, notes: Notes) -> None:
        try:
            self._writer.append(b"".join(journal.note(name, **fields) for name, fields in notes))
        except OSError:
            self._stopping.set()  # The job's probe meets the same disk, and warns.


# Imported on the samplers' threads, so that the job is not kept waiting.
def _gpus() -> Iterator[Notes]:
    from whyidle.launch.gpus import sample_gpus

    return sample_gpus()


def _conditions(command: list[str]) -> Iterator[Notes]:
    from whyidle.launch.conditions import conditions_of, revision

    yield [("conditions", {"found": {**conditions_of(command), **revision()}})]


def _host(pid: int, tasks: Path) -> Iterator[Notes]:
    from whyidle.launch.host import sample_host

    return sample_host(pid, tasks)
