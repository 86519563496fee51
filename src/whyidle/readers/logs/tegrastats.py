"""Reads `tegrastats`, which prints a Jetson's GPU, CPU, RAM and power rails on one line."""

from __future__ import annotations

import re
from dataclasses import replace
from statistics import fmean

from whyidle.model.gaps import Gap, GapId
from whyidle.model.log import Layout, Log
from whyidle.model.readings import Series
from whyidle.readers.logs import fields
from whyidle.readers.logs.fields import MIB, Field
from whyidle.readers.logs.lines import Line, LogReader
from whyidle.readers.logs.rows import Readings

# The rail that feeds the GPU, on each module, and what else it feeds.
_RAILS = {
    "POM_5V_GPU": "",  # Nano
    "VDD_SYS_GPU": "",  # TX2
    "GPU": "",  # AGX Xavier
    "VDD_GPU": "",  # TX1 and Thor
    "VDD_GPU_SOC": "the rest of the chip, but for the CPU",  # AGX Orin
    "VDD_CPU_GPU_CV": "the CPU and the vision accelerators",  # Xavier NX, Orin NX and Orin Nano
    "VDD_CPU_GPU": "the CPU",  # TX2 NX
}

# A rail or a temperature is followed by its mean since the start, which is not read.
_ITEM = re.compile(
    r"(?<![\w-])(?:"
    r"(?P<month>\d\d)-(?P<day>\d\d)-(?P<year>\d{4}) (?P<clock>\d\d:\d\d:\d\d) (?=RAM )"
    r"|RAM (?P<ram_used_bytes>\d+)/(?P<ram_total_bytes>\d+)MB"
    r"|SWAP (?P<swap_used_bytes>\d+)/\d+MB"
    r"|(?:CPU|cpu) \[(?P<cores>[^\[\]]*)\]"
    r"|GR3D(?:_FREQ)? +(?=[\d@])(?:(?P<util_pct>\d+)%)?(?:@\[?(?P<sm_clock_mhz>\d+)(?=[\s,\]]|$))?"
    r"|EMC(?:_FREQ)? (?:\d+%)?@(?P<memory_clock_mhz>\d+) "
    r"|(?:GPU|gpu)@(?P<temperature_c>\d[\d.]*)C"
    rf"|(?P<rail>{'|'.join(_RAILS)}) (?P<power_w>\d+)(?:mW|/\d)"
    r")"
)
_OWN_LINE = re.compile(r"\(lfb \d|GR3D(?:_FREQ)? +[\d@]")
_REST_OF_A_LINE = re.compile("@|VDD_|POM_")
_CORE_PCT = re.compile(r"(?<!\d)(\d{1,3})%")

_GPU_FIELDS = (
    Field("util_pct"),
    Field("sm_clock_mhz"),
    Field("memory_clock_mhz"),
    Field("temperature_c"),
    Field("power_w", 0.001),
)
# The GPU has no memory of its own, so the RAM is the host's.
_HOST_FIELDS = (
    Field("ram_used_bytes", MIB),
    Field("ram_total_bytes", MIB),
    Field("swap_used_bytes", MIB),
    Field("cpu_pct"),
    Field("usable_cores"),
)


class TegrastatsReader(LogReader):
    """Readings that each begin at their RAM, however a terminal wrapped or joined the lines."""

    NEEDLES = ("(lfb ", "gr3d")

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._readings = Readings("a tegrastats log", Layout(gpu_count=1))
        self._cells: dict[str, str] = {}  # Of the reading that is not yet finished.
        self._line = 0
        self._time = ""
        self._rail = ""

    def read(self, line: Line) -> bool:
        is_wrapped = bool(self._cells) and line.number == self._line + 1
        if not _OWN_LINE.search(line.text) and not (
            is_wrapped and _REST_OF_A_LINE.search(line.text)
        ):
            return False
        time = line.time
        is_taken = False
        for item in _ITEM.finditer(line.stamped):
            is_taken = True
            if item["year"]:
                time = f"{item['year']}-{item['month']}-{item['day']} {item['clock']}"
                continue
            cells = _cells_of(item)
            if "ram_used_bytes" in cells or self._cells.keys() & cells.keys():
                self._finish_reading()
            if not self._cells:
                self._time = time
            self._cells.update(cells)
            self._line = line.number
            self._rail = item["rail"] or self._rail
        return is_taken

    def _finish_reading(self) -> None:
        if self._cells:
            cells = [(Field(fields.INDEX), "0")]
            for field in (*_GPU_FIELDS, *_HOST_FIELDS):
                cells.append((field, self._cells.get(field.column, "")))
            self._readings.add(self._line, cells, self._time)
        self._cells = {}

    def log(self) -> Log | None:
        self._finish_reading()
        if not len(self._readings):
            return None
        log = self._readings.log()
        (gpu,) = log.gpus
        log.host = _only(gpu.series, _HOST_FIELDS)
        series = _only(gpu.series, _GPU_FIELDS)
        log.gpus = [
            replace(gpu, name="Jetson", series=series, monitor="jetson", is_integrated=True)
        ]
        if _RAILS.get(self._rail):
            why = f"The power is that of {self._rail}, which also feeds {_RAILS[self._rail]}."
            log.gaps.append(Gap(GapId.GPU_POWER, "the power of the GPU alone", why))
        return log


def _cells_of(item: re.Match[str]) -> dict[str, str]:
    cells = {name: cell for name, cell in item.groupdict().items() if cell and name != "rail"}
    loads_pct = [int(pct) for pct in _CORE_PCT.findall(cells.pop("cores", ""))]  # Less those "off".
    if loads_pct:
        cells["cpu_pct"] = f"{fmean(loads_pct):.2f}"
        cells["usable_cores"] = str(len(loads_pct))
    return cells


def _only(series: Series, kept: tuple[Field, ...]) -> Series:
    return Series(series.unix_s, {field.column: series.column(field.column) for field in kept})
