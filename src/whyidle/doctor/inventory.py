"""What `whyidle doctor` finds on this machine. It judges nothing."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import pynvml

from whyidle.launch.command import job_python
from whyidle.launch.samplers.gpus import Card, or_none
from whyidle.model.machine import Driver, Machine, Mount, SeenGpu, Torch
from whyidle.probe.metadata.procfs import Cgroup, allowed_cores

BASELINE_SAMPLES, BASELINE_PERIOD_S = 5, 0.2
DRIVER_PATIENCE_S, TORCH_PATIENCE_S = 20, 180

# By the nearest part of the PCIe tree that two cards share, as `nvidia-smi topo -m` has them.
_ROUTES = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}

_ASK_TORCH = """
import json, torch
facts = dict(version=torch.__version__, cuda=torch.version.cuda, hip=torch.version.hip)
try:
    facts["gpu_count"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(facts["gpu_count"]):
        torch.ones(1, device=index).add_(1).item()
except Exception as error:
    facts["error"] = str(error).strip().partition("\\n")[0]
print("\\n" + json.dumps(facts))
"""


def take_inventory(data: list[Path]) -> Machine:
    mounts = list(map(mount_of, data))
    driver = _within_patience()  # Before torch, whose own context would be on the cards.
    allowed, quota = allowed_cores() or 1, Cgroup().quota_cores
    shm_bytes = None
    with contextlib.suppress(OSError):
        shm_bytes = shutil.disk_usage("/dev/shm").total
    return Machine(
        driver=driver,
        torch=_ask_torch(),
        visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        machine_cores=os.cpu_count() or allowed,
        usable_cores=min(allowed, quota or allowed),
        shm_bytes=shm_bytes,
        mounts=mounts,
    )


def mount_of(path: Path) -> Mount:
    real = path.resolve(strict=True)
    around = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    # Of several mounts on one point, the last hides the others.
    nearest = max(reversed(around), key=lambda mount: len(mount.mountpoint), default=None)
    return Mount(str(path), nearest.fstype if nearest else None)


def _within_patience() -> Driver:
    answers: list[Driver] = []
    asking = threading.Thread(target=lambda: answers.append(_ask_the_driver()), daemon=True)
    asking.start()
    asking.join(DRIVER_PATIENCE_S)
    return answers[0] if answers else Driver(error=f"no answer in {DRIVER_PATIENCE_S} s")


def _ask_the_driver() -> Driver:
    try:
        pynvml.nvmlInit()
        cards = list(map(Card, range(pynvml.nvmlDeviceGetCount())))
    except pynvml.NVMLError as error:
        return Driver(error=str(error))
    readings = []
    for _ in range(BASELINE_SAMPLES if cards else 0):
        readings.append([card.read() for card in cards])
        time.sleep(BASELINE_PERIOD_S)
    cuda = or_none(pynvml.nvmlSystemGetCudaDriverVersion)
    return Driver(
        version=or_none(pynvml.nvmlSystemGetDriverVersion),
        cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
        gpus=list(map(_seen, cards, zip(*readings, strict=True))),
        links={
            f"{a.index}-{b.index}": link
            for a, b in itertools.combinations(cards, 2)
            if (link := _link(a, b))
        },
    )


def _seen(card: Card, readings: tuple[dict[str, Any], ...]) -> SeenGpu:
    utils = [each["util_pct"] for each in readings if "util_pct" in each]
    return SeenGpu(
        index=card.index,
        name=card.describe()["title"],
        util_pct=sum(utils) / len(utils) if utils else None,
        readings={name: value for each in readings for name, value in each.items()},
        pids=card.pids(),
    )


def _link(a: Card, b: Card) -> str | None:
    if a.is_linked_to(b):
        return "NVLink"
    return _ROUTES.get(or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, a.handle, b.handle))


def _ask_torch() -> Torch:
    try:
        result = subprocess.run(
            [job_python(), "-c", _ASK_TORCH],
            capture_output=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            timeout=TORCH_PATIENCE_S,
        )
    except subprocess.TimeoutExpired:
        return Torch(error=f"no answer in {TORCH_PATIENCE_S} s")
    with contextlib.suppress(ValueError, IndexError, TypeError):
        return Torch(**json.loads(result.stdout.splitlines()[-1]))
    last_words = result.stderr.strip().rpartition("\n")[2]
    return Torch(error=last_words or f"Python ended with status {result.returncode}")
