"""What a job was started with. Nothing here may be a secret."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path

from whyidle.masking import masked_command

GIT_PATIENCE_S = 10

VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE"),
    *("CUBLAS_WORKSPACE_CONFIG", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE"),
)


def conditions_of(command: list[str]) -> dict[str, str]:
    found = {
        "command": masked_command(command),
        "container": _container(),
        **{f"env.{name}": os.environ.get(name) for name in VARIABLES},
    }
    return {name: value for name, value in found.items() if value}


def _container() -> str | None:
    if image := os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER"):
        return os.path.basename(image)
    if version := os.environ.get("NVIDIA_PYTORCH_VERSION"):
        return f"NGC PyTorch {version}"
    with contextlib.suppress(OSError):  # Podman says; Docker does not.
        if found := re.search(r'^image="(.+)"', Path("/run/.containerenv").read_text(), re.M):
            return found[1]
    return None


def revision() -> dict[str, str]:
    """Of the working directory. Files that git does not track are not looked at."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(
            ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=GIT_PATIENCE_S,
        ).stdout.splitlines()
        if lines and (found := re.fullmatch(r"# branch.oid ([0-9a-f]+)", lines[0])):
            is_dirty = any(not line.startswith("#") for line in lines)
            return {"revision": found[1][:12] + (" with changes" if is_dirty else "")}
    return {}
