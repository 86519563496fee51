"""Reads the recordings of a run, whether it finished, crashed or is still going."""

from __future__ import annotations

import hashlib
import json
import math
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from whyidle import journal
from whyidle.errors import UnreadableError
from whyidle.model.gaps import Gap, GapId
from whyidle.model.run import Node, Run
from whyidle.readers.run.blocks import Contents
from whyidle.readers.run.launchers import Launcher, launcher_of, nodes_of, read_launcher
from whyidle.readers.run.many_ranks import Digest, read_each, read_processes
from whyidle.units import signal_name

# From another machine, only the age of the recordings tells a live run from a dead one.
SILENT_FOR_GOOD_S, LEFT_BEHIND_S = 60, 7
# Shells report a child's death by signal N as exit status 128 + N.
_KILLED_UNDER_A_SHELL = {128 + 2, 128 + 9, 128 + 15}


def journals_in(folder: Path) -> list[Path]:
    return sorted((folder / journal.FOLDER).glob("*" + journal.SUFFIX))


def read_run(
    *folders: Path, digest: Digest | None = None, held: Mapping[Path, Contents] | None = None
) -> Run:
    """Several folders are those of one job's nodes. `held` takes the place of their files."""
    run = Run()

    def note_damage(path: Path) -> None:
        why = f"{path.name} is damaged; what was intact was read."
        run.gaps.append(Gap(GapId.DAMAGED_JOURNAL, what="part of the run", why=why))

    # One journal may be in several folders. The longest copy is read.
    paths = sorted(held or (p for folder in folders for p in journals_in(folder)), key=_size)
    own = [path for path in paths if path.match(journal.LAUNCHERS)]
    by_header = {}
    if held:
        read = [launcher_of(held[path], _written_unix_s(path)) for path in own]
    else:
        read = read_each(read_launcher, own)
    for path, launcher in zip(own, read, strict=True):
        by_header[repr(launcher.header)] = launcher
        if launcher.damaged:
            note_damage(path)
    _refuse_separate_runs(dict(zip(own, read, strict=True)))
    launchers = sorted(by_header.values(), key=lambda launcher: launcher.header.get("host", ""))
    headers = [launcher.header for launcher in launchers if launcher.header]
    others = {path.name: path for path in paths if not path.match(journal.LAUNCHERS)}
    cwds = {header["host"]: header["cwd"] for header in headers}
    run.processes = read_processes(sorted(others.values()), cwds, digest, note_damage, held)
    run.processes.sort(key=lambda process: process.started_unix_s)
    if headers:
        run.name, run.cwd = headers[0]["name"], headers[0]["cwd"]
        run.hang_after_s = headers[0].get("hang_after_s", run.hang_after_s)
        _identify(run, min(headers, key=lambda header: header["unix_s"]))
    run.conditions = next((its.conditions for its in launchers if its.conditions), {})
    run.scrapes = next((its.scrapes for its in launchers if its.scrapes), [])
    run.is_a_machine = any(its.is_a_machine for its in launchers)
    run.gaps += dict.fromkeys(gap for launcher in launchers for gap in launcher.gaps)
    nodes = nodes_of(launchers, run.processes)
    vars(run).update(vars(next(iter(nodes.values()), Node())))
    run.nodes = nodes if len(nodes) > 1 else {}
    _settle_status(run, launchers, folders)
    return run


def _identify(run: Run, header: dict[str, Any]) -> None:
    """Say which run this is, from its first launcher's header. A copy gets the same id."""
    launch = json.dumps([header["host"], header["pid"], header["unix_s"]])
    run.id = hashlib.sha256(launch.encode()).hexdigest()[:16]
    run.user = header.get("user")
    run.scheduler_id = header.get("scheduler_id") or header.get("allocation")


def _refuse_separate_runs(launchers: dict[Path, Launcher]) -> None:
    """One job's launchers on a machine overlap in time."""
    first_ends: dict[str, tuple[float, Path]] = {}
    begun = [(path.parents[1], its) for path, its in launchers.items() if its.header]
    for folder, its in sorted(begun, key=lambda pair: pair[1].header["unix_s"]):
        host = its.header["host"]
        ended_s, other = first_ends.setdefault(host, (its.ending.get("unix_s", math.inf), folder))
        if other != folder and ended_s < its.header["unix_s"]:
            raise UnreadableError(
                f"{other} and {folder} are separate runs, not nodes of one; see `whyidle compare`"
            )


def _size(path: Path) -> int:
    return path.stat().st_size


def _settle_status(run: Run, launchers: list[Launcher], folders: tuple[Path, ...]) -> None:
    endings = [launcher.ending for launcher in launchers]
    all_ended = bool(endings) and all(endings)
    codes = [code for ending in endings if (code := ending.get("returncode")) is not None]
    if not all_ended and _is_running(run, launchers, folders):
        run.status = "running"
    elif any(codes) or (codes and all_ended):
        # A failure on one node gets the others killed, so it says more than they do.
        code = max(codes, key=lambda code: (code != 0, not _is_a_kill(code)))
        run.exit_code, run.signal = (code, None) if code >= 0 else (None, signal_name(-code))
        run.status = "killed" if _is_a_kill(code) else "failed" if code else "complete"
    elif run.processes and all(p.ended_unix_s or p.left_unix_s for p in run.processes):
        # No exit status was seen: the launcher died first, or there was none.
        run.status = "failed" if any(process.error for process in run.processes) else "complete"
    elif all_ended:
        run.status = "complete"


def _is_a_kill(code: int) -> bool:
    return code < 0 or code in _KILLED_UNDER_A_SHELL


def _is_running(run: Run, launchers: list[Launcher], folders: tuple[Path, ...]) -> bool:
    open_ended = [(p.host, p.pid) for p in run.processes if p.ended_unix_s is None]
    unended = [its.header for its in launchers if its.header and not its.ending]
    open_ended += [(header["host"], header["pid"]) for header in unended]
    files = (file for folder in folders for file in (folder / journal.FOLDER).iterdir())
    newest_unix_s = max(map(_written_unix_s, files), default=0.0)
    # A launcher writes every second, so a node that falls behind the others is lost.
    written_unix_s = {
        its.header.get("host"): its.written_unix_s
        for its in sorted(launchers, key=lambda its: its.written_unix_s)
        if its.host and len(folders) == 1 and run.nodes
    }
    has_left = {(p.host, p.pid) for p in run.processes if p.left_unix_s}  # Ray then kills them.

    def is_alive(host: str, pid: int) -> bool:
        if host == socket.gethostname():
            return _is_alive(pid, newest_unix_s)
        keeps_up = written_unix_s.get(host, newest_unix_s) > newest_unix_s - LEFT_BEHIND_S
        is_fresh = time.time() - newest_unix_s < SILENT_FOR_GOOD_S
        return keeps_up and is_fresh and (host, pid) not in has_left

    return any(is_alive(host, pid) for host, pid in open_ended)


def _written_unix_s(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except FileNotFoundError:  # Launchers remove some as they go.
        return 0.0


def _is_alive(pid: int, written_unix_s: float) -> bool:
    try:
        process = psutil.Process(pid)
        # Process ids are reused, and start times are known only to about a second.
        is_the_same = process.create_time() <= written_unix_s + 2
        return is_the_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
