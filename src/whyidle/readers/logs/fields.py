"""Maps the field names and units of nvidia-smi and DCGM to whyidle's columns."""

from __future__ import annotations

import functools
import math
import re
from typing import NamedTuple

from whyidle.readers.logs.cells import is_blank, parse_quantity

MIB = 1 << 20

# Columns that say when a row was logged and for which GPU. They are kept as text.
TIME = "time"
DATE = "date"
INDEX = "index"
NAME = "name"
UUID = "uuid"
BUS = "bus"
COUNT = "count"
HOST = "host"
TEXT_COLUMNS = (TIME, DATE, INDEX, NAME, UUID, BUS, COUNT, HOST)

ELAPSED = "elapsed_s"  # Stands in for the time.
REASONS = "clock_reasons"


class Field(NamedTuple):
    """The column of ours that one of a tool's fields goes into, and how to convert its value."""

    column: str
    scale: float = 1  # From the tool's usual unit to the column's.
    bit: int = 0  # Its bit in the mask of clock-event reasons, if the field is one of them.

    @property
    def is_whole(self) -> bool:
        return self.scale == MIB or self.column.endswith("_mhz")

    @property
    def highest(self) -> float:
        """A cell that says more is garbled."""
        if self.column.endswith("_pct"):
            return 101
        return math.inf


def by_name(*rows: tuple[Field, str]) -> dict[str, Field]:
    return {name: field for field, names in rows for name in names.split()}


def _reason(name: str, bit: int) -> tuple[Field, str]:
    return Field(REASONS, bit=bit), f"clocks_event_reasons_{name} clocks_throttle_reasons_{name}"


# nvidia-smi's names. Where a log has two for one column, the first with a value counts.
QUERY = by_name(
    (Field(TIME), "timestamp time"),
    (Field(DATE), "date"),
    (Field(INDEX), "index"),
    (Field(NAME), "name gpu_name"),
    (Field(UUID), "uuid gpu_uuid"),
    (Field(BUS), "pci_bus_id gpu_bus_id bus_id serial gpu_serial"),
    (Field(COUNT), "count"),
    (Field(HOST), "host"),
    (Field("util_pct"), "utilization_gpu"),
    (Field("memory_util_pct"), "utilization_memory"),
    (Field("memory_used_bytes", MIB), "memory_used"),
    (Field("memory_free_bytes", MIB), "memory_free"),
    (Field("memory_total_bytes", MIB), "memory_total"),
    (Field("power_w"), "power_draw power_draw_average power_draw_instant"),
    (Field("power_limit_w"), "enforced_power_limit power_limit"),
    (Field("default_power_limit_w"), "power_default_limit"),
    (Field("temperature_c"), "temperature_gpu"),
    (Field("sm_clock_mhz"), "clocks_current_sm clocks_sm clocks_current_graphics clocks_gr"),
    (Field("max_sm_clock_mhz"), "clocks_max_sm clocks_max_graphics clocks_max_gr"),
    (Field("memory_clock_mhz"), "clocks_current_memory clocks_mem"),
    (Field("pcie_generation"), "pcie_link_gen_current pcie_link_gen_gpucurrent"),
    (Field("max_pcie_generation"), "pcie_link_gen_max"),
    (Field("pcie_lanes"), "pcie_link_width_current"),
    (Field("max_pcie_lanes"), "pcie_link_width_max"),
    (Field(REASONS), "clocks_event_reasons_active clocks_throttle_reasons_active"),
    _reason("sw_power_cap", 0x4),
    _reason("hw_slowdown", 0x8),
    _reason("sw_thermal_slowdown", 0x20),
    _reason("hw_thermal_slowdown", 0x40),
    _reason("hw_power_brake_slowdown", 0x80),
)

DMON = by_name(
    (Field(TIME), "time"),
    (Field(DATE), "date"),
    (Field(INDEX), "gpu"),
    (Field("util_pct"), "sm"),  # Despite its name, it is not SM activity.
    (Field("memory_util_pct"), "mem"),
    (Field("memory_used_bytes", MIB), "fb"),
    (Field("power_w"), "pwr"),
    (Field("temperature_c"), "gtemp temp"),
    (Field("sm_clock_mhz"), "pclk"),
    (Field("memory_clock_mhz"), "mclk"),
    (Field(REASONS, bit=0x4), "pviol"),
    (Field(REASONS, bit=0x20), "tviol"),
    (Field("engine_active_pct"), "gract"),
    (Field("sm_active_pct"), "smutil"),
    (Field("tensor_active_pct"), "mmaact"),
    (Field("dram_active_pct"), "dram"),
)

# dcgmi's short names, then the exporter's, without their prefix. From DCGM 4.7, which comes with
# dcgm-exporter 4.9, a name ends in its unit.
DCGM = by_name(
    (Field("util_pct"), "gputl gpu_util"),
    (Field("memory_util_pct"), "mcutl mem_copy_util"),
    (Field("memory_used_bytes", MIB), "fbusd fb_used"),
    (Field("memory_free_bytes", MIB), "fbfre fb_free"),
    (Field("memory_total_bytes", MIB), "fbttl fb_total"),
    (Field("power_w"), "power power_usage board_power_watts"),
    (Field("power_limit_w"), "eplmt enforced_power_limit board_power_limit_enforced_watts"),
    (Field("power_limit_w"), "pmlmt power_mgmt_limit board_power_limit_requested_watts"),
    (Field("energy_j", 0.001), "totec total_energy_consumption"),
    (Field("temperature_c"), "tmptr gpu_temp gpu_temp_celsius"),
    (Field("sm_clock_mhz"), "smclk sm_clock"),
    (Field("max_sm_clock_mhz"), "smmax max_sm_clock"),
    (Field("memory_clock_mhz"), "mmclk mem_clock"),
    (Field(REASONS), "dvcctr clock_throttle_reasons clocks_event_reasons"),
    (Field("pcie_generation"), "pcilg pcie_link_gen"),
    (Field("max_pcie_generation"), "pcimg pcie_max_link_gen"),
    (Field("pcie_lanes"), "pcilw pcie_link_width"),
    (Field("max_pcie_lanes"), "pcimw pcie_max_link_width"),
    (Field("engine_active_pct", 100), "gract gr_engine_active gr_engine_util_ratio"),
    (Field("sm_active_pct", 100), "smact sm_active sm_util_ratio"),
    (Field("tensor_active_pct", 100), "tenso pipe_tensor_active tensor_util_ratio"),
    (Field("dram_active_pct", 100), "drama dram_active dram_util_ratio"),
    (Field("util_pct", 100), "gpu_util_ratio"),
    (Field("memory_util_pct", 100), "memory_util_ratio"),
    (Field("memory_used_bytes"), "fb_used_bytes"),
    (Field("memory_free_bytes"), "fb_free_bytes"),
    (Field("memory_total_bytes"), "fb_capacity_bytes"),
    (Field("energy_j"), "gpu_energy_joules_total"),
    (Field("sm_clock_mhz", 1e-6), "sm_clock_hertz"),
    (Field("max_sm_clock_mhz", 1e-6), "sm_max_clock_hertz"),
    (Field("memory_clock_mhz", 1e-6), "memory_clock_hertz"),
)

_UNITS = {"gib": 1024.0, "gb": 1024.0, "kib": 1 / 1024, "mw": 0.001, "ghz": 1000.0}
# How the name of a column in each unit ends. A cell in another column has shifted.
_ENDINGS = {"%": "_pct", "w": "_w", "mhz": "_mhz", **dict.fromkeys(("mib", "mb", "gb"), "_bytes")}
_BRACKETED = re.compile(r"\[(.*?)\]|\((.*?)\)")


@functools.lru_cache(maxsize=1 << 12)
def query_field(heading: str) -> Field | None:
    """Return the field for one of nvidia-smi's headings, such as "power.draw [W]"."""
    heading = heading.lower()
    field = QUERY.get(re.sub("[^a-z0-9]+", "_", _BRACKETED.sub("", heading)).strip("_"))
    bracketed = _BRACKETED.search(heading)
    if field and bracketed:
        unit = bracketed[0][1:-1]
        return field._replace(scale=field.scale * _UNITS.get(unit, 1))
    return field


@functools.lru_cache(maxsize=1 << 16)
def value_of(field: Field, cell: str) -> float | None:
    """Return the cell's value in the column's unit: NaN if it is blank, None if it is garbled."""
    if field.bit and cell.lower() == "active":
        return field.bit
    if field.bit and cell.lower() == "not active":
        return 0
    if is_blank(cell):
        return math.nan
    quantity = parse_quantity(cell, field.is_whole)
    if quantity is None:
        return None
    value, unit = quantity
    if math.isnan(value):
        return value
    if field.bit:
        return field.bit if value > 0 else 0
    if not field.column.endswith(_ENDINGS.get(unit.lower(), "")):
        return None
    scale = field.scale
    if scale in (1, MIB):  # Otherwise the heading has named the unit already.
        scale *= _UNITS.get(unit.lower(), 1)
    value *= scale
    if value > field.highest:
        return None
    return value
