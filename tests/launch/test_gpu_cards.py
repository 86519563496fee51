"""Cards that are refused, numbered in two ways, or made to run at their power limit."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.jobs import environment, kinds

from whyidle.analysis.machine import readings
from whyidle.doctor.checks import checks_of
from whyidle.doctor.inventory import take_inventory
from whyidle.model.log import Log
from whyidle.model.machine import Driver, Machine, SeenGpu, Torch
from whyidle.model.process import Process
from whyidle.model.readings import Gpu, Series
from whyidle.model.run import Run
from whyidle.pipeline import report_on

T4 = {
    "name": "Tesla T4",
    "utilization.gpu": 99,
    "clocks.sm": 900,
    "clocks.max.sm": 1590,
    "power.draw": 69,
    "power.limit": 70,
    "temperature.gpu": 72,
    "clocks_event_reasons.active": "0x4",
}
REASONS = "clocks_event_reasons.active"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"clocks.sm": 585}, None),
        ({"power.limit": None}, None),
        ({"name": None, "power.limit": None}, None),
        ({REASONS: None}, None),
        ({"name": "NVIDIA L4", "power.limit": 72, "power.draw": 72, "clocks.max.sm": 2040}, None),
        ({"power.limit": 60, "power.draw": 59}, "power"),
        ({"name": "RTX A4000", "power.default_limit": 140}, "power"),
        ({"clocks.sm": 300}, "power"),
        ({REASONS: "0x88"}, "power"),
        ({REASONS: "0x24", "temperature.gpu": 86}, "thermal"),
    ],
)
def test_a_t4_at_its_limit_is_healthy_unless_more_is_wrong(tmp_path, change, cause):
    cells = {name: value for name, value in (T4 | change).items() if value is not None}
    rows = [["index", *cells], *[[0, *cells.values()]] * 10]
    (tmp_path / "gpu.csv").write_text("".join(", ".join(map(str, row)) + "\n" for row in rows))
    report = report_on(tmp_path / "gpu.csv")
    assert kinds(report) == ["THROTTLED"] * bool(cause) + ["COMPUTE_BOUND"]
    assert report["verdict"]["cause"] == cause


def test_a_live_t4_is_healthy(quick, nvml):
    source = """
        from support import simulator
        model.register_forward_hook(lambda *_: simulator.stream.launch(0.1))
        optimizer = sgd(model.to("sim"))
        for x in batches(12):
            model(x.to("sim")).sum().backward()
            optimizer.step()
    """
    summary = quick(source, env={**nvml, "NVML_UTIL": "0,99", "NVML_FAULT": "t4"})
    assert summary["gpus"][0]["power_limit_w"] == 70
    assert "THROTTLED" not in kinds(summary)


ASK_THE_DRIVER = """
import json
from whyidle.doctor import checks, inventory
inventory._ask_torch = inventory.Torch
inventory.BASELINE_PERIOD_S = 0
print(json.dumps(checks.checks_of(inventory.take_inventory([]))))
"""


@pytest.mark.parametrize(("fault", "status"), [("refused", "unknown"), ("fallen", "problem")])
def test_doctor_goes_on_past_a_refused_card(nvml, fault, status):
    env = {**environment(), **nvml, "NVML_FAULT": fault}
    checks = json.loads(subprocess.check_output([sys.executable, "-c", ASK_THE_DRIVER], env=env))
    statuses = {check["name"]: check["status"] for check in checks}
    assert (statuses["driver"], statuses["GPU 0"]) == ("ok", status)
    assert "GPU 1" in statuses


def test_doctor_gives_torch_s_number_for_a_card():
    cards = [SeenGpu(index, "L4", 0, {}, [], f"GPU-{uuid}") for index, uuid in enumerate("abc")]
    torch = Torch(None, "2.9.0", "12.6", None, 2, ["c", "b"])
    machine = Machine(Driver(gpus=cards), torch, "2,1", 8, 8, None, [])
    found = {check["name"]: check["found"] for check in checks_of(machine)}
    assert found["GPU 0"].endswith("torch does not see it.")
    assert "torch" not in found["GPU 1"]
    assert found["GPU 2"].endswith("cuda:0.")


def card(index, name="A100", util_pct=0.0):
    series = Series(np.arange(5.0), {"util_pct": np.full(5, util_pct)})
    return Gpu(index, f"GPU-{index}", name, series)


def run_on(cards, visible, used=()):
    process = Process(1, "host", 0, 0, device="cuda:0", gpu_uuids=[*used], visible_gpus=visible)
    return Run(processes=[replace(process, unpack=lambda _: process)], gpus=cards)


@pytest.mark.parametrize(
    ("cards", "visible", "listed"),
    [
        ([card(0), card(1)], "1", [1]),
        ([card(2), card(3)], "0", [2]),  # The first two are refused.
        ([card(0, "T400"), card(1)], "0", [0, 1]),  # CUDA's first is the faster.
        ([card(0, "T400"), card(1)], "GPU-1", [1]),
        ([card(0, "T400"), card(1)], "-1", []),
    ],
)
def test_numbers_in_cuda_visible_devices_are_cuda_s(cards, visible, listed):
    gpus = readings.gpu_readings(run_on(cards, visible), None)
    assert [gpu["index"] for gpu in gpus] == listed


@pytest.mark.parametrize(
    ("other", "visible", "spare"), [("T400", "0", []), ("A100", "0", []), ("A100", "1,0", [0])]
)
def test_a_card_is_spare_only_if_the_job_surely_saw_it(other, visible, spare):
    run = run_on([card(0, other), card(1, util_pct=99.0)], visible, used="1")
    assert readings.spare_gpus(run, readings.gpu_readings(run, None)) == spare


def test_a_log_beside_a_run_loses_the_cards_of_other_jobs():
    logs = [Log("csv", [card(0, util_pct=99.0), card(1, util_pct=99.0), card(2)])]
    (log,) = readings.without_others_gpus(logs, run_on([], None, used="1"))
    assert [gpu.index for gpu in log.gpus] == [1, 2]
    assert readings.without_others_gpus(logs, run_on([], None, used="7")) == logs


@pytest.mark.gpu
def test_a_real_card_under_full_load_is_no_fault(project):
    summary = project.train("""
        model = nn.Linear(8192, 8192).half().cuda()
        optimizer, x = sgd(model), torch.randn(8192, 8192).half().cuda()
        for step in range(400):
            model(x).mean().backward()
            optimizer.step()
        torch.cuda.synchronize()
    """)
    assert summary["verdict"]["kind"] == "COMPUTE_BOUND"


@pytest.mark.gpu
def test_every_card_of_torch_s_is_one_that_doctor_could_open():
    machine = take_inventory([])
    assert len(machine.torch.gpu_uuids) == machine.torch.gpu_count
    opened = {gpu.uuid for gpu in machine.driver.gpus}
    assert {f"GPU-{uuid}" for uuid in machine.torch.gpu_uuids} <= opened
