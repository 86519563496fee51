"""Measures the health of each of a job's GPUs, on however many nodes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from whyidle.analysis.machine.gpu_health import GpuHealth, measure_health
from whyidle.analysis.series import Window, during
from whyidle.model.readings import Series
from whyidle.model.run import Run


def measure_healths(run: Run, steady: dict[str, Window], used: set[str | None]) -> list[GpuHealth]:
    """Return how the GPUs with these UUIDs fared. `steady` has each host's window."""

    def without_readings(host: str) -> dict[int, GpuHealth]:
        healths = {}
        for at, gpu in enumerate(run.nodes.get(host, run).gpus):
            in_steady_state = during(gpu.series, steady[host])
            if gpu.uuid in used and in_steady_state is not None:
                # A pool would send them all back.
                bare = replace(gpu, series=no_readings)
                healths[at] = replace(measure_health(gpu, in_steady_state), gpu=bare)
        return healths

    no_readings = Series(np.zeros(0), {})
    healths = []
    for host, by_position in zip(steady, run.map(without_readings, list(steady)), strict=True):
        for at, health in by_position.items():
            gpu = run.nodes.get(host, run).gpus[at]
            if run.nodes:
                gpu = replace(gpu, host=host)
            healths.append(replace(health, gpu=gpu))
    return healths
