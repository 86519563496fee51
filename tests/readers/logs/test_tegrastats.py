"""tegrastats, written here in the layout of each Jetson module."""

import json
import random
import textwrap

import pytest
from support.log_files import fix_of, gap_ids, means, report, said

MIB = 1 << 20
START = "RAM 2000/8000MB (lfb 66x4MB) SWAP 74/4000MB (cached 1MB) "
CORES = "CPU [20%@1479,off,40%@1479] "
MODULES = {
    "TX1": START
    + "cpu [20%,40%]@1734 EMC 3%@1600 APE 25 GR3D {util}%@921 GPU@50.5C VDD_GPU {mw}/9",
    "Nano": START + "IRAM 0/252kB(lfb 252kB) " + CORES + "EMC_FREQ 3%@1600 GR3D_FREQ {util}%@921 "
    "PMIC@100C GPU@50.5C POM_5V_IN 7000/6000 POM_5V_GPU {mw}/9 POM_5V_CPU 900/800",
    "TX2": START + CORES + "GR3D_FREQ {util}%@921 BCPU@60C GPU@50.5C VDD_SYS_GPU {mw}/9 VDD_IN 7/6",
    "AGX Xavier": START + CORES + "GR3D_FREQ {util}% GPU@50.5C GPU {mw}/9 CPU 466/466 SOC 90/80",
    "AGX Orin": "03-01-2026 10:00:{at:02} " + START + CORES + "GR3D_FREQ {util}%@[921,921] "
    "GR3D2_FREQ 0%@921 gpu@50.5C tj@60C VDD_GPU_SOC {mw}mW/9mW VDD_CPU_CV 1552mW/1552mW",
    "Orin Nano": "03-01-2026 10:00:{at:02} " + START + CORES + "GR3D_FREQ {util}% gpu@50.5C/70C "
    "VDD_IN 9180mW/7292mW/9999mW VDD_CPU_GPU_CV {mw}mW/9mW/9999mW",
}
THOR = START + CORES + "GR3D_FREQ @[1574,1574,1574] gpu@38.75C VDD_GPU 4927mW/9mW VIN 20000mW/9mW\n"


def log(line, utils_pct=(20, 40, 20, 40)):
    return "".join(
        line.format(at=at, util=util, mw=100 * util) + "\n" for at, util in enumerate(utils_pct)
    )


@pytest.mark.parametrize("module", MODULES)
def test_each_module_gives_the_same_readings(tmp_path, module):
    summary = report(tmp_path, log(MODULES[module]))
    assert means(summary) == [(4, 30, 3)]
    assert summary["gpus"][0]["temperature_c_max"] == 50.5
    assert summary["gpus"][0]["memory_used_bytes_max"] is None
    host = summary["host"]
    assert (host["cpu_pct_mean"], host["ram_used_bytes_max"]) == (30, 2000 * MIB)
    assert said(summary) == ["MODERATE_GPU_UTILIZATION"]
    assert gap_ids(summary) == ["gpu_power"] * ("Orin" in module) + ["steps_and_lines"]
    assert summary["stages_s"]["total"] == (4 if "Orin" in module else None)
    assert "disk" not in summary["verdict"]["evidence"]


def test_lines_may_be_joined_wrapped_or_among_a_job_s(tmp_path):
    text = log(MODULES["Nano"])
    wrapped = "".join(textwrap.fill(line, 120) + "\n" for line in text.splitlines())
    among = text.replace("\n", "\nepoch 3: RAM 12/64MB GPU 5/6\n")
    for changed in (
        text.replace("\n", " "),
        text.replace(" POM_5V_IN", "\nPOM_5V_IN"),
        wrapped,
        among,
    ):
        assert means(report(tmp_path, changed)) == [(4, 30, 3)]


def test_thor_s_clocks_are_not_utilization(tmp_path):
    summary = report(tmp_path, THOR * 5)
    assert means(summary) == [(5, None, pytest.approx(4.927))]
    assert said(summary) == ["INCOMPLETE_DATA"]
    assert "Thor" in fix_of(summary)
    assert "MIG" not in json.dumps(summary)


def test_one_line_is_too_little(tmp_path):
    summary = report(tmp_path, log(MODULES["Nano"], [99]))
    assert said(summary) == ["INCOMPLETE_DATA"]
    assert "tegrastats" in fix_of(summary)


def test_only_idle_stretches_that_last_are_bursts(tmp_path):
    instants = random.Random(0).choices([0, 99], k=300)
    assert said(report(tmp_path, log(MODULES["Nano"], instants))) == ["MODERATE_GPU_UTILIZATION"]
    stretches = ([99] * 12 + [0] * 8) * 6
    assert "BURSTY_GPU" in said(report(tmp_path, log(MODULES["Nano"], stretches)))


def test_full_cores_and_full_ram_are_named(tmp_path):
    text = log(MODULES["Nano"].replace("[20%", "[99%").replace(",40%", ",97%"))
    summary = report(tmp_path, text)
    assert said(summary)[0] == "CPU_CONTENTION"
    assert "processes" not in summary["verdict"]["evidence"]
    line = MODULES["Nano"].replace("SWAP 74", "SWAP {mw}")
    assert "HOST_PRESSURE swap" not in said(report(tmp_path, log(line)))
    assert "HOST_PRESSURE swap" in said(report(tmp_path, log(line.replace("RAM 2000", "RAM 7800"))))
