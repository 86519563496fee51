"""`whyidle doctor`: on the stand-in driver, and on made-up machines."""

import json
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from whyidle.doctor.checks import checks_of
from whyidle.doctor.inventory import mount_of
from whyidle.model.machine import Driver, Machine, Mount, SeenGpu, Torch

CARD = SeenGpu(0, "NVIDIA L4", 0, {"memory_used_bytes": 0, "memory_total_bytes": 24 << 30}, [])
SOUND = Machine(
    Driver(None, "550.54", (12, 4), [CARD]),
    Torch(None, "2.5.1", "12.6", None, 1),
    visible_gpus=None,
    machine_cores=64,
    usable_cores=8,
    shm_bytes=8 << 30,
    mounts=[Mount("/data", "ext4")],
)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"torch": Torch(None, "2.9.0", "13.0")}, ["torch", "driver"]),
        ({"torch": Torch("no kernel image", "2.1.0", "11.8", None, 1)}, ["torch"]),
        ({"torch": Torch("No module named 'torch'")}, ["torch"]),
        ({"usable_cores": 2}, ["cores"]),
        ({"shm_bytes": 64 << 20}, ["/dev/shm"]),
        ({"mounts": [Mount("/a", "nfs4"), Mount("/b", "fuse.gcsfuse")]}, ["data", "data"]),
        ({"driver": replace(SOUND.driver, gpus=[replace(CARD, util_pct=60)])}, ["GPU 0"]),
    ],
)
def test_what_is_raised(change, expected):
    raised = [check for check in checks_of(replace(SOUND, **change)) if check["status"] != "ok"]
    assert [check["name"] for check in raised] == expected
    assert all(check["fix"] for check in raised)


def test_a_path_is_on_the_nearest_mount_above_its_target(tmp_path, monkeypatch):
    (tmp_path / "nas/set").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "nas/set")
    mounts = {"/": "ext4", f"{tmp_path}/nas": "nfs4", f"{tmp_path}/nas/se": "tmpfs"}
    listed = [SimpleNamespace(mountpoint=point, fstype=kind) for point, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    assert mount_of(tmp_path / "link").file_system == "nfs4"


@pytest.mark.cold
def test_the_driver_and_torch_are_asked(project, nvml):
    hidden = {**nvml, "NVML_FAULT": "shared", "CUDA_VISIBLE_DEVICES": ""}
    result = project.whyidle("doctor", "--json", "--data", ".", env=hidden)
    found = {check["name"]: check["found"] for check in json.loads(result.stdout)["checks"]}
    assert "sees no GPU" in found["torch"]
    assert found["driver"].startswith("550.54.15, for CUDA up to 12.4.")
    assert "process 4242" in found["GPU 0"]
    assert "process" not in found["GPU 1"]
    assert "1 pair by SYS" in found["topology"]
    assert {"cores", "/dev/shm", "data"} <= found.keys()


def test_a_missing_path_gets_one_line(project):
    result = project.whyidle("doctor", "--data", "nowhere")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


@pytest.mark.gpu
def test_a_real_machine(project):
    checks = json.loads(project.whyidle("doctor", "--json").stdout)["checks"]
    assert [check["status"] for check in checks[:2]] == ["ok", "ok"]
