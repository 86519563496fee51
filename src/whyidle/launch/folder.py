"""Finds a run a folder that no other run has."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from pathlib import Path

from whyidle import journal

DEFAULT_ROOT = Path("whyidle-runs")


def default_folder(name: str) -> Path:
    with contextlib.suppress(FileExistsError):
        DEFAULT_ROOT.mkdir()
        (DEFAULT_ROOT / ".gitignore").write_text("*\n")
    stem = re.sub(r"[^\w.-]+", "_", name.removesuffix(".py"))[:40]
    return DEFAULT_ROOT / f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}"


def claim(wanted: Path) -> Path:
    """`wanted` itself, or if a run is there already, the first free one of wanted-2, wanted-3..."""
    folder = wanted
    for attempt in itertools.count(2):
        folder.mkdir(parents=True, exist_ok=True)
        if not any(folder.glob("final_summary.*")):
            with contextlib.suppress(FileExistsError):
                (folder / journal.FOLDER).mkdir()  # Atomic, so two runs at once cannot both win.
                break
        name = f"{wanted.name}-{attempt}"
        # "." has no name to add to, and its parent is not ours to write in.
        folder = (
            wanted.with_name(name) if wanted.name not in ("", "..") else wanted / f"run-{attempt}"
        )
    return folder
