"""Who this process is: its rank and its GPUs. Both are settled late, so they are read late."""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.device_clock import backend
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def note_identity(device: torch.device | None) -> None:
    module = backend(device) if device is not None and hasattr(torch, device.type) else None
    cards = [] if device is None else _cards(module, device)
    recorder.note(
        "identity",
        rank=_rank(),
        device=None if device is None else str(device),
        gpu_uuids=[str(card.uuid) for card in cards if getattr(card, "uuid", None) is not None],
        device_total_bytes=getattr(cards[0], "total_memory", None) if cards else None,
        compute_capability=getattr(cards[0], "major", None) if cards else None,
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def _cards(module: Any, device: torch.device) -> list[Any]:
    """The properties of each card in use, this device's first."""
    if not hasattr(module, "get_device_properties"):
        return []
    indices = [device.index or 0]
    if device.type == "cuda":
        # A model may be spread over several cards. Asking the allocator creates no context.
        indices += [i for i in range(module.device_count()) if module.memory_reserved(i)]
    return [module.get_device_properties(i) for i in dict.fromkeys(indices)]


def declare_backend(device: torch.device) -> None:
    """A backend written in Python runs beneath the user's lines, and is none of them."""
    name = getattr(getattr(getattr(torch, device.type, None), "Event", None), "__module__", "")
    path = getattr(sys.modules.get(name), "__file__", None)
    if path and name != "__main__" and frames.library_of(path) is None:
        frames.declare_library(path, marks.DEVICE_MODULE)
