"""GPU and host readings, through the real nvidia-ml-py on a stand-in driver."""

import pytest
from support.jobs import kinds

from whyidle.readers.run.folder import read_run

# The sleeps make the run long enough to sample, and each step's shares plain.
ON_THE_SIMULATOR = """
    from support import simulator
    def collate(rows):
        time.sleep({input_s})
        return torch.stack(rows)
    model.register_forward_hook(lambda *_: simulator.stream.launch(0.1))
    optimizer = sgd(model.to("sim"))
    for x in batches(15, collate_fn=collate):
        loss = model(x.to("sim")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
"""
HEALTHY = ON_THE_SIMULATOR.format(input_s=0)
ON_THE_CPU = """
    model.register_forward_hook(lambda *_: time.sleep(0.1))
    for x in batches(15):
        model(x)
"""


def gaps(summary):
    return [gap["what"] for gap in summary["not_measured"]]


def test_the_job_s_card_is_matched_by_uuid(project, nvml):
    summary = project.train(HEALTHY, env={**nvml, "NVML_UTIL": "5,95", "CUDA_VISIBLE_DEVICES": "0"})
    (gpu,) = summary["gpus"]
    assert gpu.pop("samples") >= 3
    assert gpu.pop("energy_j") == pytest.approx(550.25 * summary["stages_s"]["total"], rel=0.5)
    card = read_run(project.path / "run").gpus[1]
    assert (card.nvlinks, card.pcie_generation, card.pcie_lanes) == (11, 5, 16)
    assert set(card.series.column("clock_reasons")) == {0x20}
    assert gpu == pytest.approx(
        {
            "index": 1,
            "host": None,
            "uuid": "GPU-11111111-aaaa-bbbb-cccc-000000000001",
            "name": "NVIDIA H100 80GB HBM3",
            "used_by_job": True,
            "util_pct_mean": 95,
            "active_util_pct_mean": 95,
            "steady_util_pct_mean": 95,
            "memory_used_bytes_max": 20 << 30,
            "memory_total_bytes": 80 << 30,
            "power_w_mean": 550.25,
            "active_power_w_mean": 550.25,
            "power_limit_w": 700,
            "temperature_c_max": 61,
            "sm_clock_mhz_mean": 1980,
            "memory_clock_mhz_mean": 2619,
            **{f"{part}_active_pct_mean": None for part in ("engine", "sm", "tensor", "dram")},
        }
    )
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert "H100 80GB HBM3, 95% busy, 20.0/80 GiB, 550 W, 61 C, 1980 MHz" in project.result.stderr
    host = summary["host"]
    assert 0 < host["ram_used_bytes_max"] < host["ram_total_bytes"]
    assert 0 < host["job_cores_mean"] <= host["usable_cores"]
    assert 0 < host["cpu_pct_mean"] <= 100


@pytest.mark.parametrize(
    ("util_pct", "input_s", "expected"),
    [
        (29, 0, ["LOW_GPU_UTILIZATION", "COMPUTE_BOUND"]),
        (30, 0, ["COMPUTE_BOUND", "MODERATE_GPU_UTILIZATION"]),
        (70, 0, ["COMPUTE_BOUND", "MODERATE_GPU_UTILIZATION"]),
        (71, 0, ["COMPUTE_BOUND"]),
        (20, 0.2, ["INPUT_BOUND", "SYNC_BOUND", "LOW_GPU_UTILIZATION"]),
    ],
)
def test_utilization_is_a_symptom(quick, nvml, util_pct, input_s, expected):
    source = ON_THE_SIMULATOR.format(input_s=input_s)
    assert kinds(quick(source, env={**nvml, "NVML_UTIL": f"100,{util_pct}"})) == expected


def test_a_hot_card_leads(quick, nvml):
    summary = quick(HEALTHY, env={**nvml, "NVML_UTIL": "0,99", "NVML_FAULT": "hot"})
    assert (summary["verdict"]["kind"], summary["verdict"]["cause"]) == ("THROTTLED", "thermal")
    assert "900 of 1,980 MHz" in summary["verdict"]["evidence"]


def test_activity_comes_through_gpm_and_a_narrow_link_is_noted(quick, nvml):
    faults = {"NVML_UTIL": "0,99", "NVML_SM": "21.5", "NVML_FAULT": "narrow"}
    summary = quick(HEALTHY, env={**nvml, **faults})
    (gpu,) = summary["gpus"]
    activity = [gpu[f"{part}_active_pct_mean"] for part in ("sm", "tensor", "dram")]
    assert activity == [pytest.approx(21.5), pytest.approx(7), None]
    assert kinds(summary)[0] == "COMPUTE_BOUND"
    assert {"BUSY_BUT_LIGHT", "PCIE_DEGRADED"} <= {each["kind"] for each in summary["findings"]}


def test_a_cpu_job_lists_the_visible_cards_as_unused(project, quick, nvml):
    tell_the_build = 'open("cuda", "w").write(torch.version.cuda or "")'
    summary = quick(tell_the_build, ON_THE_CPU, env={**nvml, "CUDA_VISIBLE_DEVICES": "1"})
    assert [(gpu["index"], gpu["used_by_job"]) for gpu in summary["gpus"]] == [(1, False)]
    assert kinds(summary) == ["GPU_UNUSED", "LOW_GPU_UTILIZATION"]
    build = "model_on_cpu" if (project.path / "cuda").read_text() else "cpu_build"
    assert summary["verdict"]["cause"] == build


def test_an_unsupported_reading_is_null(quick, nvml):
    summary = quick(HEALTHY, env={**nvml, "NVML_FAULT": "unsupported"})
    (gpu,) = summary["gpus"]
    assert (gpu["util_pct_mean"], gpu["power_w_mean"], gpu["temperature_c_max"]) == (None, None, 61)
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert "GPU utilization" in gaps(summary)


def test_a_card_that_stops_answering_does_not_read_as_idle(quick, nvml):
    summary = quick(HEALTHY, env={**nvml, "NVML_UTIL": "90,90", "NVML_FAULT": "lost"})
    assert summary["gpus"][0]["util_pct_mean"] == pytest.approx(90)


@pytest.mark.parametrize("fault", ["no_driver", "hang"])
def test_the_job_and_its_report_need_no_driver(project, nvml, fault):
    summary = project.train(ON_THE_CPU, env={**nvml, "NVML_FAULT": fault})
    assert (summary["gpus"], summary["steps"]["count"]) == ([], 15)
    assert "GPU readings" in gaps(summary)
    assert summary["host"]["samples"] >= 3


@pytest.mark.gpu
def test_a_real_card_is_matched_and_reads_busy(project):
    summary = project.train("""
        model, x = nn.Linear(8192, 8192).cuda(), torch.randn(8192, 8192, device="cuda")
        optimizer, deadline = sgd(model), time.time() + 6
        while time.time() < deadline:
            loss = model(x).mean()
            loss.backward()
            optimizer.step()
            loss.item()
    """)
    (gpu,) = summary["gpus"]
    assert gpu["used_by_job"]
    assert gpu["steady_util_pct_mean"] > 70
    assert gpu["memory_used_bytes_max"] > 1 << 29
    assert kinds(summary) == ["COMPUTE_BOUND"]
