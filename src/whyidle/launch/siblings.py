"""Tells when several launchers are parts of one job: one for each node, or one for each task."""

from __future__ import annotations

import hashlib
import os
import re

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
