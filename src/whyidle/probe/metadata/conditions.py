"""What the job runs on and with, as seen from inside it."""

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
LONGEST_PATH = 1024


def versions() -> dict[str, str]:
    # Not getattr: a lazy module would import itself.
    modules = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in LIBRARIES}
    found = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        **{name: fields.get("__version__") for name, fields in modules.items()},
    }
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def precision(device: torch.device | None) -> str | None:
    """Autocast's, if it is on."""
    if not torch._C._is_any_autocast_enabled():
        return None
    dtype = torch.get_autocast_dtype(device.type if device else "cpu")
    return str(dtype).removeprefix("torch.")


def file_system_of(dataset: Any) -> str | None:
    """Of the first path that a data set holds. The path itself is not recorded."""
    fields = getattr(dataset, "__dict__", {})
    for value in [*fields.values(), *getattr(fields.get("dataset"), "__dict__", {}).values()]:
        for _ in range(2):  # A list of paths, or of paths with their labels.
            value = value[0] if type(value) in (list, tuple) and value else value
        is_a_path = isinstance(value, os.PathLike) or type(value) is str
        if is_a_path and 0 < len(str(value)) < LONGEST_PATH and os.path.exists(str(value)):
            return _mount_type(os.path.realpath(str(value)))
    return None


def _mount_type(path: str) -> str | None:
    try:
        with open("/proc/self/mounts", encoding="utf-8", errors="replace") as file:
            mounts = [line.split()[1:3] for line in file]
    except OSError:
        return None
    around = [pair for pair in mounts if f"{path}/".startswith(pair[0].rstrip("/") + "/")]
    return max(reversed(around), key=lambda pair: len(pair[0]))[1] if around else None
