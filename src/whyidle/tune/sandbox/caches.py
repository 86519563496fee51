"""Lets trials read the caches of downloads and compiled code, and keeps their writes elsewhere.

Native code reads a cache by path, so it must find what Python has just written there. Each cache's
variable therefore points into a copy-on-write view, which all trials of one search share. Under
its real path, a cache is guarded like any other folder.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import tempfile
from pathlib import Path

from whyidle.probe.trial.overlay import Access, Overlay

# Only those that are set are redirected: the job's own code may set one that they would override.
_OPTIONAL = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
    *("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "TRITON_HOME"),
)
# Native code updates these in place, which a view made of links cannot take. They start empty.
_EMPTY = ("HF_XET_CACHE", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


def redirect_caches(folder: str) -> dict[str, str]:
    """Make the view in an empty folder, and return the variables that lead there."""
    view = Overlay(view_in(folder), {}, [], keeps_links_inside=True)
    view.begin()
    variables = {name: os.path.join(folder, name.lower()) for name in _EMPTY}
    for name, path in _caches().items():
        real = os.path.realpath(os.path.expanduser(path))
        with contextlib.suppress(OSError):  # No folder can be there, so the job finds none either.
            os.makedirs(view.locate(real, Access.MODIFY), exist_ok=True)
        variables[name] = view.root + real
    return variables


def view_in(folder: str) -> str:
    return os.path.join(folder, "view")


def _caches() -> dict[str, str | Path]:
    user = "root"
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    defaults: dict[str, str | Path] = {
        "XDG_CACHE_HOME": "~/.cache",
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or "~", ".triton", "cache"),
    }
    given = {name: os.environ[name] for name in (*defaults, *_OPTIONAL) if os.environ.get(name)}
    return {**defaults, **given}
