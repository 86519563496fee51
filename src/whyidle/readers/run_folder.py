"""Reads the recordings of a run, whether it finished, crashed or is still going."""

from __future__ import annotations

import signal
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from whyidle import journal
from whyidle.model.report import Gap
from whyidle.model.run import Gpu, Run
from whyidle.readers.journals import Contents, read_journal, series_of
from whyidle.readers.processes import read_processes

# From another machine, only the age of the recordings tells a live run from a dead one.
SILENT_FOR_GOOD_S = 60
# Shells report a child's death by signal N as exit status 128 + N.
_KILLED_UNDER_A_SHELL = {128 + 2, 128 + 9, 128 + 15}


def journals_in(folder: Path) -> list[Path]:
    return sorted((folder / journal.FOLDER).glob("*" + journal.SUFFIX))


def read_run(folder: Path) -> Run:
    run = Run()
    paths = journals_in(folder)
    everything = {path.name: read_journal(path) for path in paths}
    for name, contents in everything.items():
        if contents.damaged:
            run.gaps.append(
                Gap(what="part of the run", why=f"{name} is damaged; what was intact was read.")
            )
    launcher = everything.pop(journal.LAUNCHER, Contents())
    header = launcher.last("header")
    run.processes = read_processes(list(everything.values()), header.get("cwd"))
    run.processes.sort(key=lambda process: process.started_unix_s)
    run.name = header.get("name")
    run.started_unix_s = header.get("unix_s")
    run.visible_gpus = header.get("visible_gpus")
    run.gaps += [Gap(what=note["what"], why=note["why"]) for note in launcher.all("gap")]
    run.gpus = _gpus(launcher)
    run.host = series_of(launcher.all("host"))
    _settle_ending(run, launcher, paths)
    return run


def _gpus(launcher: Contents) -> list[Gpu]:
    samples = launcher.all("gpu")
    return [
        Gpu(card["index"], card["uuid"], card["title"], series)
        for card in launcher.all("gpu_card")
        if (series := series_of([s for s in samples if s["index"] == card["index"]]))
    ]


def _settle_ending(run: Run, launcher: Contents, paths: list[Path]) -> None:
    ending = launcher.last("exit")
    run.ended_unix_s = ending.get("unix_s")
    code = ending.get("returncode")
    if code is not None:
        run.exit_code, run.signal = (code, None) if code >= 0 else (None, _signal_name(-code))
        killed = code < 0 or code in _KILLED_UNDER_A_SHELL
        run.status = "killed" if killed else "failed" if code else "complete"
    elif not ending and _is_running(run, launcher.last("header"), paths):
        run.status = "running"
    elif run.processes and all(process.ended_unix_s for process in run.processes):
        # No exit status was seen: the launcher died first, or there was none.
        run.status = "failed" if any(process.error for process in run.processes) else "complete"
    elif ending:
        run.status = "complete"
    if run.ended_unix_s is None:
        run.ended_unix_s = max(_last_signs_of_life(run), default=None)


def _last_signs_of_life(run: Run) -> list[float]:
    times = [float(run.host.unix_s[-1])] if run.host else []
    for process in run.processes:
        times += [process.unix_s(int(timeline.host_us[-1])) for timeline in process.timelines]
        times += [process.ended_unix_s] if process.ended_unix_s else []
    return times


def _is_running(run: Run, header: dict[str, Any], paths: list[Path]) -> bool:
    open_ended = [(p.host, p.pid) for p in run.processes if p.ended_unix_s is None]
    open_ended += [(header["host"], header["pid"])] if header else []
    written_unix_s = max((path.stat().st_mtime for path in paths), default=0.0)
    return any(
        _is_alive(pid, written_unix_s)
        if host == socket.gethostname()
        else time.time() - written_unix_s < SILENT_FOR_GOOD_S
        for host, pid in open_ended
    )


def _is_alive(pid: int, written_unix_s: float) -> bool:
    try:
        process = psutil.Process(pid)
        # Process ids are reused, and start times are known only to about a second.
        is_the_same = process.create_time() <= written_unix_s + 2
        return is_the_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
