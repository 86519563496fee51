"""Lets trials read the caches of downloads and compiled code, and keeps their writes elsewhere.

Native code reads a cache by path, so it must find what Python has just written there. Each cache's
variable therefore points into a copy-on-write overlay, which all trials of one search share.
Under its real path, a cache is guarded like any other folder.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import tempfile
from pathlib import Path

from whyidle.probe.trial.overlay import Access, Overlay

# These are redirected only if set, since they could override one that the job's own code sets.
_OPTIONAL_CACHES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"),
    *("HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "TRITON_HOME"),
)
# Native code updates these in place, which an overlay of links cannot allow. They start empty.
_EMPTY_CACHES = ("HF_XET_CACHE", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


def redirect_caches(folder: str) -> dict[str, str]:
    """Make the overlay in an empty folder, and return the variables that lead there."""
    overlay = Overlay(overlay_root(folder), {}, [], keeps_links_inside=True)
    overlay.begin()
    variables = {name: os.path.join(folder, name.lower()) for name in _EMPTY_CACHES}
    for name, path in _cache_paths().items():
        real = os.path.realpath(os.path.expanduser(path))
        with contextlib.suppress(OSError):  # No folder can be there, so the job finds none either.
            os.makedirs(overlay.locate(real, Access.MODIFY), exist_ok=True)
        variables[name] = overlay.root + real
    return variables


def overlay_root(folder: str) -> str:
    return os.path.join(folder, "view")


def _cache_paths() -> dict[str, str | Path]:
    """Return the path of each cache, by the environment variable that moves it."""
    user = "root"
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    defaults: dict[str, str | Path] = {
        "XDG_CACHE_HOME": "~/.cache",
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or "~", ".triton", "cache"),
    }
    given = {
        name: os.environ[name] for name in (*defaults, *_OPTIONAL_CACHES) if os.environ.get(name)
    }
    return {**defaults, **given}
