"""Collects the facts about this machine that `checks.py` judges."""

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
from whyidle.model.machine import Driver, Machine, Mount, RefusedGpu, SeenGpu, Torch
from whyidle.probe.metadata.procfs import Cgroup, allowed_cores

BASELINE_SAMPLES = 5
BASELINE_PERIOD_S = 0.2
DRIVER_TIMEOUT_S = 20
TORCH_TIMEOUT_S = 180

# By the nearest part of the PCIe tree that two cards share, as `nvidia-smi topo -m` has them.
_ROUTES = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}

_ASK_TORCH = """
import json, torch
facts = dict(version=torch.__version__, cuda=torch.version.cuda, hip=torch.version.hip)
try:
    facts["gpu_count"] = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(facts["gpu_count"]))
    facts["gpu_uuids"] = [str(card.uuid) for card in cards if hasattr(card, "uuid")]
    for index in range(facts["gpu_count"]):
        torch.ones(1, device=index).add_(1).item()
except Exception as error:
    facts["error"] = str(error).strip().partition("\\n")[0]
print("\\n" + json.dumps(facts))
"""


def take_inventory(data_paths: list[Path]) -> Machine:
    mounts = [mount_of(path) for path in data_paths]
    driver = _ask_driver_with_timeout()  # Before torch, whose CUDA context would be on the cards.
    allowed = allowed_cores() or 1
    quota = Cgroup().quota_cores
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
    """Return the type of the file system that holds a path. Raise OSError if it does not exist."""
    real = path.resolve(strict=True)
    mounts = psutil.disk_partitions(all=True)
    enclosing = [mount for mount in mounts if real.is_relative_to(mount.mountpoint)]
    if not enclosing:
        return Mount(str(path), None)
    # Of several mounts on one point, the last hides the others.
    nearest = max(reversed(enclosing), key=lambda mount: len(mount.mountpoint))
    return Mount(str(path), nearest.fstype)


def _ask_driver_with_timeout() -> Driver:
    answers: list[Driver] = []
    thread = threading.Thread(target=lambda: answers.append(_ask_driver()), daemon=True)
    thread.start()
    thread.join(DRIVER_TIMEOUT_S)
    if answers:
        return answers[0]
    return Driver(error=f"no answer in {DRIVER_TIMEOUT_S} s")


def _ask_driver() -> Driver:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Driver(error=str(error))
    cards = []
    refused = []
    for index in range(count):
        try:
            cards.append(Card(index))
        except pynvml.NVMLError as error:
            is_forbidden = error.value == pynvml.NVML_ERROR_NO_PERMISSION
            refused.append(RefusedGpu(index, str(error), is_forbidden))
    return Driver(
        gpus=_sample_baseline(cards),
        version=or_none(pynvml.nvmlSystemGetDriverVersion),
        cuda=_newest_supported_cuda(),
        links=_links(cards),
        refused=refused,
    )


def _newest_supported_cuda() -> tuple[int, int] | None:
    version = or_none(pynvml.nvmlSystemGetCudaDriverVersion)  # 12040 stands for 12.4.
    if not version:
        return None
    return version // 1000, version % 1000 // 10


def _sample_baseline(cards: list[Card]) -> list[SeenGpu]:
    if not cards:
        return []
    readings: dict[int, list[dict[str, Any]]] = {card.index: [] for card in cards}
    for _ in range(BASELINE_SAMPLES):
        for card in cards:
            readings[card.index].append(card.read())
        time.sleep(BASELINE_PERIOD_S)
    return [_summarize_gpu(card, readings[card.index]) for card in cards]


def _summarize_gpu(card: Card, readings: list[dict[str, Any]]) -> SeenGpu:
    """Return a card's mean utilization, and the latest value of every other reading."""
    utils_pct = [reading["util_pct"] for reading in readings if "util_pct" in reading]
    mean_util_pct = None
    if utils_pct:
        mean_util_pct = sum(utils_pct) / len(utils_pct)
    description = card.describe()
    return SeenGpu(
        index=card.index,
        name=description["title"],
        util_pct=mean_util_pct,
        readings={name: value for reading in readings for name, value in reading.items()},
        pids=card.pids(),
        uuid=description["uuid"],
    )


def _links(cards: list[Card]) -> dict[str, str]:
    """Return how each pair of cards is joined, where the driver says."""
    links = {}
    for first, second in itertools.combinations(cards, 2):
        link = _link(first, second)
        if link:
            links[f"{first.index}-{second.index}"] = link
    return links


def _link(first: Card, second: Card) -> str | None:
    if first.is_linked_to(second):
        return "NVLink"
    ancestor = or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, first.handle, second.handle)
    return _ROUTES.get(ancestor)


def _ask_torch() -> Torch:
    try:
        result = subprocess.run(
            [job_python(), "-c", _ASK_TORCH],
            capture_output=True,
            errors="replace",
            stdin=subprocess.DEVNULL,
            timeout=TORCH_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Torch(error=f"no answer in {TORCH_TIMEOUT_S} s")
    with contextlib.suppress(ValueError, IndexError, TypeError):
        return Torch(**json.loads(result.stdout.splitlines()[-1]))
    last_line = result.stderr.strip().rpartition("\n")[2]
    return Torch(error=last_line or f"Python ended with status {result.returncode}")
