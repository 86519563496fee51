"""Notes this process's rank and its GPUs. Both are settled late, so they are read late."""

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
    device_name = None
    gpus = []
    if device is not None:
        device_name = str(device)
        gpus = _gpu_properties(device)
    main_gpu = next(iter(gpus), None)
    recorder.note(
        "identity",
        rank=_rank(),
        device=device_name,
        gpu_uuids=[str(gpu.uuid) for gpu in gpus if getattr(gpu, "uuid", None) is not None],
        device_total_bytes=getattr(main_gpu, "total_memory", None),
        compute_capability=getattr(main_gpu, "major", None),
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return int(torch.distributed.get_rank())
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def _gpu_properties(device: torch.device) -> list[Any]:
    """Return the properties of each GPU in use, with this device's first."""
    if not hasattr(torch, device.type):
        return []
    module = backend(device)
    if not hasattr(module, "get_device_properties"):
        return []
    indices = [device.index or 0, *_indices_with_memory(module)]
    return [module.get_device_properties(i) for i in dict.fromkeys(indices)]


def _indices_with_memory(module: Any) -> list[int]:
    """Return the GPUs that hold some of the job's memory. Asking creates no context."""
    if not hasattr(module, "memory_reserved"):
        return []
    try:
        return [i for i in range(module.device_count()) if module.memory_reserved(i)]
    except RuntimeError:  # A pluggable allocator, such as RMM's, keeps no statistics.
        return []


def declare_backend(device: torch.device) -> None:
    """Declare a device backend that is written in Python a library, so that it is never blamed."""
    event_class = getattr(getattr(torch, device.type, None), "Event", None)
    name = getattr(event_class, "__module__", "")
    path = getattr(sys.modules.get(name), "__file__", None)
    if path and name != "__main__" and frames.library_of(path) is None:
        frames.declare_library(path, marks.DEVICE_MODULE)
