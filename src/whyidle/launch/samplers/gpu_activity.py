"""Reads SM, tensor and memory activity from NVML's GPU Performance Monitoring (GPM)."""

from __future__ import annotations

import time
from typing import Any

import pynvml

_METRICS = {  # By NVML's id.
    "engine_active_pct": 1,
    "sm_active_pct": 2,
    "tensor_active_pct": 5,
    "dram_active_pct": 10,
}
# NVML needs its two samples to be further apart than this.
SHORTEST_S = 0.1


class Activity:
    """One card's activity counters, which Hopper and newer cards have.

    Creating it raises NVMLError or AttributeError if the card, driver or bindings lack GPM.
    """

    def __init__(self, handle: Any) -> None:
        if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._handle = handle
        self._earlier = pynvml.nvmlGpmSampleAlloc()
        self._later = pynvml.nvmlGpmSampleAlloc()
        pynvml.nvmlGpmSampleGet(handle, self._earlier)
        self._earlier_s = time.monotonic()

    def read(self) -> dict[str, float]:
        """Return each metric's mean over the time since the last reading."""
        if time.monotonic() - self._earlier_s <= SHORTEST_S:
            return {}
        pynvml.nvmlGpmSampleGet(self._handle, self._later)
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = len(_METRICS)
        request.sample1 = self._earlier
        request.sample2 = self._later
        self._earlier, self._later = self._later, self._earlier  # The two buffers are reused.
        self._earlier_s = time.monotonic()
        for metric, number in zip(request.metrics, _METRICS.values(), strict=False):
            metric.metricId = number
        pynvml.nvmlGpmMetricsGet(request)
        return {
            name: round(metric.value, 1)
            for name, metric in zip(_METRICS, request.metrics, strict=False)
            if metric.nvmlReturn == pynvml.NVML_SUCCESS and 0 <= metric.value <= 100
        }
