"""Finds a run its folder: one that no other run has, or the one that the job's other nodes use."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

from whyidle import journal

_SEVERAL_NODES = re.compile(r"--(?:nnodes|num[-_]machines|num[-_]nodes)[= ]+(?!1(?![\d:]))\S")
_MEETING = re.compile(
    r"--(?:(?:master[-_]port|main[-_]process[-_]port|rdzv[-_]id)[= ]+|rdzv[-_]endpoint[= ]+\S+:)"
    r"(\S+)"
)
_ADDRESS = re.compile(r"--(?:master[-_]addr|main[-_]process[-_]ip|rdzv[-_]endpoint)[= ]+([^\s:]+)")


def job_key(command: list[str], folder_is_named: bool) -> str | None:
    """The same for all launchers of a job, and None for one that seems to be on its own."""
    text = " ".join(command)
    if _exceeds_one("SLURM_STEP_NUM_TASKS"):
        return f"slurm-{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    if _SEVERAL_NODES.search(text):
        facts = sorted(_MEETING.findall(text))
    elif _exceeds_one("WORLD_SIZE") or _exceeds_one("OMPI_COMM_WORLD_SIZE"):
        facts = [os.environ.get(name, "") for name in ("MASTER_PORT", "PMIX_NAMESPACE")]
    else:
        return None
    # The first node may call itself localhost. Without a folder's name, though, the address is
    # all that tells two jobs apart.
    if not folder_is_named:
        facts += _ADDRESS.findall(text) or [os.environ.get("MASTER_ADDR", "")]
    return "job-" + hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]


def _exceeds_one(variable: str) -> bool:
    value = os.environ.get(variable, "")
    return value.isdecimal() and int(value) > 1


DEFAULT_ROOT = Path("whyidle-runs")
FINISHED = "finished"  # Made by the launcher that writes the final report.

HEADER_WAIT_S = 2
HEADER_BYTES = 16384
SILENT_FOR_GOOD_S = 30


def default_folder(name: str, job_key: str | None = None) -> Path:
    with contextlib.suppress(FileExistsError):
        DEFAULT_ROOT.mkdir()
        (DEFAULT_ROOT / ".gitignore").write_text("*\n")
    stem = re.sub(r"[^\w.-]+", "_", name.removesuffix(".py"))[:40]
    # Nodes do not start in the same second, so they cannot go by the time.
    return DEFAULT_ROOT / f"{job_key or time.strftime('%Y%m%d-%H%M%S')}-{stem}"


def claim(wanted: Path, job: dict[str, Any], may_share_a_host: bool) -> tuple[Path, bool]:
    """The first of wanted, wanted-2... that is free or is this job's, and whether it was free."""
    folder = wanted
    for attempt in itertools.count(2):
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.glob("final_summary.*")):
            with contextlib.suppress(FileExistsError):
                (folder / journal.FOLDER).mkdir()  # Atomic, so two runs at once cannot both win.
                break
        if _is_this_job(folder / journal.FOLDER, job, may_share_a_host):
            return folder, False
        numbered = f"{wanted.name}-{attempt}"
        # "." has no name to add to, and its parent is not ours to write in.
        has_a_name = wanted.name not in ("", "..")
        folder = wanted.with_name(numbered) if has_a_name else wanted / f"run-{attempt}"
    return folder, True


def wins(path: Path) -> bool:
    """True for the one process, on whichever node, that makes this file."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except OSError:
        return False
    return True


def _is_this_job(recordings: Path, job: dict[str, Any], may_share_a_host: bool) -> bool:
    if not job["job_key"] or not recordings.is_dir() or (recordings / FINISHED).exists():
        return False
    header = _header(recordings)
    if header is None or any(header.get(name) != value for name, value in job.items()):
        return False
    if header["host"] == socket.gethostname():
        return may_share_a_host and os.path.exists(f"/proc/{header['pid']}")
    return _is_being_written(recordings)


def _header(recordings: Path) -> dict[str, Any] | None:
    """The first launcher may have made the folder a moment ago."""
    deadline = time.monotonic() + HEADER_WAIT_S
    while True:
        with contextlib.suppress(OSError), (recordings / journal.LAUNCHER).open("rb") as file:
            if header := journal.read_header(file.read(HEADER_BYTES)):
                return header
        if time.monotonic() > deadline or any(recordings.parent.glob("final_summary.*")):
            return None
        time.sleep(0.02)


def _is_being_written(recordings: Path) -> bool:
    try:
        # The file server's clock is the only one that all nodes share.
        with tempfile.TemporaryFile(dir=recordings) as fresh:
            now_s = os.fstat(fresh.fileno()).st_mtime
        launchers = recordings.glob(journal.LAUNCHERS + journal.SUFFIX)
        return any(now_s - path.stat().st_mtime < SILENT_FOR_GOOD_S for path in launchers)
    except OSError:
        return False
