"""The one gateway to NVML. Every card is sampled: which ones the job uses is known only later."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from whyidle.journal import Notes

_PERMANENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _memory(handle: Any) -> Any:
    try:  # The first version counts what the driver reserves as used.
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetMemoryInfo(handle)


def _temperature_c(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)
    except pynvml.NVMLError:
        if not hasattr(pynvml, "nvmlDeviceGetTemperatureV"):
            raise
        return pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU)


_READINGS: dict[str, Callable[[Any], float]] = {
    "util_pct": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_used_bytes": lambda handle: _memory(handle).used,
    "memory_total_bytes": lambda handle: _memory(handle).total,
    "power_w": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    "power_limit_w": lambda handle: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
    "temperature_c": _temperature_c,
    "sm_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
}


class _Card:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._readings = dict(_READINGS)

    def describe(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "uuid": self._text(pynvml.nvmlDeviceGetUUID),
            "title": self._text(pynvml.nvmlDeviceGetName),
        }

    def _text(self, read: Callable[[Any], str]) -> str | None:
        try:
            return read(self._handle)
        except (pynvml.NVMLError, UnicodeDecodeError):
            return None

    def read(self) -> dict[str, Any]:
        values: dict[str, Any] = {"index": self.index}
        for name, read in list(self._readings.items()):
            try:
                values[name] = read(self._handle)
            except pynvml.NVMLError as error:
                if error.value in _PERMANENT:
                    del self._readings[name]
        return values


def sample_gpus() -> Iterator[Notes]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield [_gap("GPU readings", f"No NVIDIA driver answered: {error}.")]
        return
    cards: list[_Card] = []
    notes = [] if count else [_gap("GPU readings", "The driver lists no GPU.")]
    for index in range(count):
        try:
            cards.append(_Card(index))
        except pynvml.NVMLError as error:
            notes.append(_gap(f"GPU {index}", f"The driver refused it: {error}."))
    notes += [("gpu_card", card.describe()) for card in cards]
    while True:
        yield notes + [("gpu", card.read()) for card in cards]
        notes = []


def _gap(what: str, why: str) -> tuple[str, dict[str, Any]]:
    return "gap", {"what": what, "why": why}
