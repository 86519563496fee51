"""Who this process is: its rank and its GPUs. Both are settled late, so they are read late."""

from __future__ import annotations

import os
from typing import Any

import torch

from whyidle.probe.device import backend
from whyidle.probe.recorder import recorder

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def note_identity(device: torch.device | None) -> None:
    recorder.note(
        "identity",
        rank=_rank(),
        device=None if device is None else str(device),
        gpu_uuids=[] if device is None else _gpu_uuids(device),
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def _gpu_uuids(device: torch.device) -> list[str]:
    module: Any = backend(device) if hasattr(torch, device.type) else None
    if not hasattr(module, "get_device_properties"):
        return []
    indices = {device.index or 0}
    if device.type == "cuda":
        # A model may be spread over several cards. Asking the allocator creates no context.
        indices.update(i for i in range(module.device_count()) if module.memory_reserved(i))
    uuids = (getattr(module.get_device_properties(i), "uuid", None) for i in sorted(indices))
    return [str(uuid) for uuid in uuids if uuid is not None]
