"""What to tell a user whose readings are too few, in the terms of the tool that took them."""

from __future__ import annotations

from typing import NamedTuple

from whyidle.analysis.machine.log_facts import LogFacts
from whyidle.model.readings import Monitor
from whyidle.rules.wording import LOG_FOR_LONGER


class Advice(NamedTuple):
    """How to get more readings from one kind of monitor, and why utilization may be missing."""

    log_for_longer: str
    why_no_utilization: str
    get_utilization: str


_AMD = "Log a minute or more while the job runs: amd-smi monitor -ptuv -w 1"
_JETSON = (
    "Log a minute or more while the job runs: sudo tegrastats --interval 100 --logfile gpu.log"
)
_ADVICE: dict[Monitor, Advice] = {
    "nvidia": Advice(
        LOG_FOR_LONGER,
        "It was not among the fields, or the driver gives none, as under MIG. If it has "
        "another heading, name the columns with --columns.",
        f"{LOG_FOR_LONGER}. Under MIG, use: dcgmi dmon -e 1001,1002",
    ),
    "amd": Advice(
        _AMD,
        "It was not asked for, or the tool gives none, as amd-smi on some APUs.",
        f"{_AMD}. If that prints N/A, repeat: rocm-smi --showuse",
    ),
    "jetson": Advice(
        _JETSON,
        "GR3D_FREQ has no percentage, as on Thor, or is left out, as on old modules without sudo.",
        f"{_JETSON}. On Thor, use: nvidia-smi --query-gpu=timestamp,utilization.gpu "
        "--format=csv -l 1",
    ),
    "tracker": Advice(
        "Export the system metrics of a run that has lasted some minutes.",
        "It was not among the exported metrics.",
        "Export it too: system/gpu.0.gpu in W&B, or system/gpu_0_utilization_percentage in MLflow.",
    ),
}


def advice_on(log: LogFacts) -> Advice:
    return _ADVICE[next((gpu.monitor for gpu in log.gpus), "nvidia")]
