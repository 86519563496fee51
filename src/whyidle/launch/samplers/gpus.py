"""Reads the GPUs through NVML. It reads all of them: which the job uses is known only later."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import pynvml

from whyidle.journal import Notes
from whyidle.launch.samplers.gpu_activity import Activity
from whyidle.model.gaps import Gap, GapId, no_gpu_readings

_P2P_OVER_NVLINK = 2
_PERMANENT_ERRORS = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def or_none(read: Callable[..., Any], *arguments: Any) -> Any:
    """Return the result of an NVML call, or None if it fails."""
    try:
        return read(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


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


def _clock_reasons(handle: Any) -> Any:
    try:
        return pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    except (AttributeError, pynvml.NVMLError):  # Drivers before 535 have only the older name.
        return pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)


def _nvlinks(handle: Any) -> int:
    active = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):
            active += pynvml.nvmlDeviceGetNvLinkState(handle, link)
    return active


_READINGS: dict[str, Callable[[Any], float]] = {
    "util_pct": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "memory_used_bytes": lambda handle: _memory(handle).used,
    "memory_total_bytes": lambda handle: _memory(handle).total,
    "power_w": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000,
    "power_limit_w": lambda handle: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
    "temperature_c": _temperature_c,
    "sm_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
    "clock_reasons": _clock_reasons,
    "energy_j": lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000,
    "pcie_generation": pynvml.nvmlDeviceGetCurrPcieLinkGeneration,
    "pcie_lanes": pynvml.nvmlDeviceGetCurrPcieLinkWidth,
}
# These never change, so they are asked for only until the driver has answered.
_CONSTANTS: dict[str, Callable[[Any], float]] = {
    "max_sm_clock_mhz": lambda card: pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM),
    "default_power_limit_w": lambda card: (
        pynvml.nvmlDeviceGetPowerManagementDefaultLimit(card) / 1000
    ),
    "max_pcie_generation": pynvml.nvmlDeviceGetMaxPcieLinkGeneration,
    "max_pcie_lanes": pynvml.nvmlDeviceGetMaxPcieLinkWidth,
}


class Card:
    """One GPU. A reading that its driver does not support is not asked for again."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._readings = {**_READINGS, **_CONSTANTS}
        self._activity = None
        with contextlib.suppress(pynvml.NVMLError, AttributeError):
            self._activity = Activity(self.handle)

    def describe(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "uuid": or_none(pynvml.nvmlDeviceGetUUID, self.handle),
            "title": or_none(pynvml.nvmlDeviceGetName, self.handle),
            "nvlinks": or_none(_nvlinks, self.handle),
            "pcie_generation": or_none(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, self.handle),
            "pcie_lanes": or_none(pynvml.nvmlDeviceGetMaxPcieLinkWidth, self.handle),
        }

    def is_linked_to(self, other: Card) -> bool | None:
        """Return whether NVLink joins the two. Cards bridged in pairs have no link to others."""
        status = or_none(pynvml.nvmlDeviceGetP2PStatus, self.handle, other.handle, _P2P_OVER_NVLINK)
        if status is None:
            return None
        return bool(status == 0)

    def pids(self) -> list[int] | None:
        running = or_none(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle)
        if running is None:
            return None
        return [process.pid for process in running]

    def programs(self) -> list[str]:
        return list(map(_program, self.pids() or ()))

    def read(self) -> dict[str, Any]:
        values: dict[str, Any] = {"index": self.index}
        for name, read in list(self._readings.items()):
            try:
                values[name] = read(self.handle)
            except pynvml.NVMLError as error:
                if error.value in _PERMANENT_ERRORS:
                    del self._readings[name]
            if name in _CONSTANTS and name in values:
                del self._readings[name]
        if self._activity:
            with contextlib.suppress(pynvml.NVMLError):
                values.update(self._activity.read())
        return values


def sample_gpus(with_programs: bool) -> Iterator[Notes]:
    """Yield a reading of every card, for ever. The first also describes the cards."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        yield [no_gpu_readings(f"No NVIDIA driver answered: {error}.").as_note()]
        return
    cards, notes = _open_cards(count)
    notes += _describe_cards(cards)
    last_programs: dict[int, list[str]] = {card.index: [] for card in cards}
    while True:
        if with_programs:
            for card in cards:
                programs = card.programs()
                if programs != last_programs[card.index]:
                    notes.append(("gpu_programs", {"index": card.index, "programs": programs}))
                    last_programs[card.index] = programs
        yield notes + [("gpu", card.read()) for card in cards]
        notes = []


def _open_cards(count: int) -> tuple[list[Card], Notes]:
    """Return the cards that can be read, and notes that say why any others cannot."""
    if not count:
        return [], [no_gpu_readings("The driver lists no GPU.").as_note()]
    cards = []
    notes: Notes = []
    for index in range(count):
        try:
            cards.append(Card(index))
        except pynvml.NVMLError as error:
            why = f"The driver refused it: {error}."
            notes.append(Gap(GapId.GPU_REFUSED, f"GPU {index}", why).as_note())
    return cards, notes


def _describe_cards(cards: list[Card]) -> Notes:
    notes: Notes = []
    driver = or_none(pynvml.nvmlSystemGetDriverVersion)
    if driver is not None:
        notes.append(("conditions", {"found": {"driver": driver}}))
    for card in cards:
        others = [other for other in cards if other is not card]
        unlinked = [other.index for other in others if card.is_linked_to(other) is False]
        notes.append(("gpu_card", {**card.describe(), "no_nvlink_to": unlinked}))
    return notes


def _program(pid: int) -> str:
    """Return a process's name, which a container may hide. Its arguments may hold a key."""
    try:
        return f"{psutil.Process(pid).name()} {pid}"
    except psutil.Error:
        return f"pid {pid}"
