"""Collects what a job was started with: its command, container, variables and git revision.

These are stored and shared, so none may hold a secret.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path

from whyidle.masking import masked_command

GIT_TIMEOUT_S = 10

VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TOKENIZERS_PARALLELISM"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE"),
    *("CUBLAS_WORKSPACE_CONFIG", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SHM_DISABLE"),
)


def conditions_of(command: list[str]) -> dict[str, str]:
    conditions = {
        "command": masked_command(command),
        "container": _container(),
        **{f"env.{name}": os.environ.get(name) for name in VARIABLES},
    }
    return {name: value for name, value in conditions.items() if value}


def _container() -> str | None:
    image = os.environ.get("APPTAINER_CONTAINER") or os.environ.get("SINGULARITY_CONTAINER")
    if image:
        return os.path.basename(image)
    ngc_version = os.environ.get("NVIDIA_PYTORCH_VERSION")
    if ngc_version:
        return f"NGC PyTorch {ngc_version}"
    with contextlib.suppress(OSError):  # Podman names its image here. Docker has no such file.
        match = re.search(r'^image="(.+)"', Path("/run/.containerenv").read_text(), re.M)
        if match:
            return match[1]
    return None


def revision() -> dict[str, str]:
    """Return the working directory's git commit, if any. Untracked files are not changes."""
    try:
        lines = subprocess.run(
            ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=GIT_TIMEOUT_S,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    if not lines:
        return {}
    match = re.fullmatch(r"# branch.oid ([0-9a-f]+)", lines[0])
    if not match:
        return {}
    commit = match[1][:12]
    if any(not line.startswith("#") for line in lines):
        commit += " with changes"
    return {"revision": commit}
