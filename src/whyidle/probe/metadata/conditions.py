"""Reads the conditions that a job runs under: versions, precision and the data's file system."""

from __future__ import annotations

import os
import platform
import sys
from typing import Any

import torch

LIBRARIES = (
    *("numpy", "torchvision", "triton", "transformers", "diffusers", "accelerate", "datasets"),
    *("lightning", "pytorch_lightning", "deepspeed", "peft", "timm", "flash_attn", "xformers"),
)
MAX_PATH_CHARS = 1024


def versions() -> dict[str, str]:
    """Return the versions of Python, torch and the well-known libraries that are imported."""
    # Not getattr: a lazy module would import itself.
    modules = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in LIBRARIES}
    candidates = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        **{name: fields.get("__version__") for name, fields in modules.items()},
    }
    return {name: str(version) for name, version in candidates.items() if isinstance(version, str)}


def precision(device: torch.device | None) -> str | None:
    """Return autocast's dtype, or None if autocast is off."""
    if not torch._C._is_any_autocast_enabled():
        return None
    device_type = "cpu"
    if device:
        device_type = device.type
    dtype = torch.get_autocast_dtype(device_type)
    return str(dtype).removeprefix("torch.")


def file_system_of(dataset: Any) -> str | None:
    """Return the file system type of the first path in a data set. The path is not recorded."""
    fields = getattr(dataset, "__dict__", {})
    for value in [*fields.values(), *getattr(fields.get("dataset"), "__dict__", {}).values()]:
        for _ in range(2):  # A list of paths, or of paths with their labels.
            if type(value) in (list, tuple) and value:
                value = value[0]
        is_a_path = isinstance(value, os.PathLike) or type(value) is str
        if is_a_path and 0 < len(str(value)) < MAX_PATH_CHARS and os.path.exists(str(value)):
            return _mount_type(os.path.realpath(str(value)))
    return None


def _mount_type(path: str) -> str | None:
    try:
        with open("/proc/self/mounts", encoding="utf-8", errors="replace") as file:
            mounts = [line.split()[1:3] for line in file]
    except OSError:
        return None
    containing = [pair for pair in mounts if f"{path}/".startswith(pair[0].rstrip("/") + "/")]
    if not containing:
        return None
    # The longest mount point wins and, among equals, the one that was mounted last.
    _, file_system = max(reversed(containing), key=lambda pair: len(pair[0]))
    return file_system
