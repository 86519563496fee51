"""Tells what a CSV's columns hold, from nvidia-smi's names or from those that people write.

Every word of a heading must be known, so `avg_gpu_util` or `cpu_util` is never taken for a reading.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from whyidle.readers.logs import fields
from whyidle.readers.logs.fields import MIB, Field, query_field

LONGEST_HEADING_CHARS = 80

_SYNONYMS = {
    word: synonyms.split()[0]
    for synonyms in (
        "gpu gpus nvidia nvml smi cuda graphics vga",
        "util utilization utilisation utilizations utils utl utility",
        "memory mem fb",
        "vram gpumem gmem",
        "used usage use load busy",
        "total capacity",
        "free available avail",
        "power pwr",
        "draw consumption",
        "limit cap",
        "temperature temp",
        "clock clocks clk freq frequency",
        "sm core gr",
        "index idx id number num no",
        "time timestamp ts t datetime",
        "host hostname node nodename machine server worker pod container",
        "name model",
        "pct percent percentage perc",
        "mib mb mbytes megabytes",
        "gib gb",
        "kib kb",
        "b bytes",
        "w watt watts",
        "c celsius degc deg",
        "s sec secs seconds",
        "min minutes",
    )
    for word in synonyms.split()
}
_CHINESE = {
    "利用率": "util",
    "使用率": "util",
    "显存": "vram",
    "温度": "temp",
    "功耗": "power",
    "时间": "time",
}
_FILLERS = {"current", "rate", "in", "instant", "stamp", "utc", "iso", "local", "wall", "unix"}
# By unit: what it measures, and its size in the usual unit of that.
_UNITS = {
    "pct": ("share", 1.0),
    "frac": ("share", 100.0),
    "fraction": ("share", 100.0),
    "mib": ("memory", 1.0),
    "gib": ("memory", 1024.0),
    "kib": ("memory", 1 / 1024),
    "b": ("memory", 1 / MIB),
    "w": ("power", 1.0),
    "mw": ("power", 0.001),
    "c": ("temperature", 1.0),
    "mhz": ("clock", 1.0),
    "ghz": ("clock", 1000.0),
    "s": ("time", 1.0),
    "ms": ("time", 0.001),
    "us": ("time", 1e-6),
    "ns": ("time", 1e-9),
    "min": ("time", 60.0),
}
_USED = Field("memory_used_bytes", MIB)
# Each field, what its unit measures, and the sets of words that name it. "-" is the unit alone.
_MEANINGS = (
    (Field("util_pct"), "share", "util, used, sm util, sm used, compute util, -"),
    (Field("memory_util_pct"), "share", "memory util"),
    (_USED, "memory", "memory used, memory, used, -"),
    (Field("memory_total_bytes", MIB), "memory", "memory total"),
    (Field("memory_free_bytes", MIB), "memory", "memory free"),
    (Field("power_w"), "power", "power, power draw, power used, -"),
    (Field("power_limit_w"), "power", "power limit"),
    (Field("temperature_c"), "temperature", "temperature, -"),
    (Field("sm_clock_mhz"), "clock", "clock, sm clock, sm"),
    (Field("max_sm_clock_mhz"), "clock", "max clock, max sm clock"),
    (Field("memory_clock_mhz"), "clock", "memory clock"),
    (Field(fields.TIME), "time", "time, date time, epoch, epoch time, sample time"),
    (Field(fields.TIME), "time", "elapsed, elapsed time, relative time, time rel, -"),
    (Field(fields.INDEX), "", "index, device, device index, card, card index, rank"),
    (Field(fields.NAME), "", "name, device name, product name"),
    (Field(fields.UUID), "", "uuid"),
    (Field(fields.HOST), "", "host, host name, host index"),
)
_OF_THE_HOST = {"cpu", "ram", "rss", "swap", "sys", "system", "disk", "proc", "process", "load1"}
_OF_AN_EXPERIMENT = {"model", "batch", "config", "experiment", "method", "scenario", "dataset"}

_WORD = re.compile(r"[^\W\d_]+\d*|\d+")
_CAMEL_CASE = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=GPU)(?=[A-Z][a-z])")
_GPU_NUMBER = re.compile(r"(?:gpu|cuda)[\W_]?(\d{1,2})(?![\d])|(?<=[a-z])[_ ](\d{1,2})$")
_HAS_A_VALUE = re.compile(r"[:=]\s*\d|^[-+]?\d")


class Column(NamedTuple):
    """One column of a CSV."""

    heading: str
    field: Field | None = None
    gpu: int | None = None  # Where each GPU has columns of its own.
    is_own: bool = False  # It is not nvidia-smi's name, so its cells must bear it out.
    has_unit: bool = False
    names_a_gpu: bool = False

    @property
    def is_a_reading(self) -> bool:
        return bool(self.field and self.field.column not in (*fields.TEXT_COLUMNS, fields.ELAPSED))

    def holds(self, column: str) -> bool:
        return bool(self.field and self.field.column == column)


def _words(heading: str) -> list[str]:
    spaced = _CAMEL_CASE.sub(" ", heading).lower().replace("%", " pct ")
    for chinese, english in _CHINESE.items():
        spaced = spaced.replace(chinese, f" {english} ")
    return _WORD.findall(re.sub("gpu(?=util|usage|load|temp|power|id)", "gpu ", spaced))


@functools.lru_cache(maxsize=1 << 12)
def _column(heading: str) -> Column:
    field = query_field(heading)
    if field and re.search(r"[a-z]\.[a-z]", heading.lower()):
        return Column(heading, field, has_unit=True, names_a_gpu=True)
    if len(heading) > LONGEST_HEADING_CHARS:
        return Column(heading)
    text = " ".join(_words(heading))
    gpu = None
    numbered = _GPU_NUMBER.search(text)
    if numbered:
        gpu = int(numbered[1] or numbered[2])
        text = _GPU_NUMBER.sub(" gpu " if numbered[1] else "", text, count=1)
    words = {_SYNONYMS.get(word, word) for word in text.split()} - _FILLERS
    names_a_gpu = bool(words & {"gpu", "vram"})
    if "vram" in words:
        words.add("memory")
    units = words & _UNITS.keys()
    words -= {"gpu", "vram", *units}
    if len(units) > 1 or ("model" in text and not names_a_gpu):
        return Column(heading, names_a_gpu=names_a_gpu)
    unit = next(iter(units), None)
    if not words and not unit and names_a_gpu and gpu is None:
        words = {"index"}
    if not words and not unit and "unix" in text:
        words = {"time"}
    own = _meaning(words, unit, names_a_gpu)
    if own is None and field and not unit:  # One of nvidia-smi's, with "_" for ".".
        return Column(heading, field, has_unit=True, names_a_gpu=names_a_gpu)
    column = Column(heading, own, gpu, True, bool(unit), names_a_gpu)
    if gpu is not None and not column.is_a_reading:
        return Column(heading, names_a_gpu=names_a_gpu)
    return column


def _meaning(words: set[str], unit: str | None, names_a_gpu: bool) -> Field | None:
    measure, scale = _UNITS.get(unit or "", ("", 1.0))
    if words <= {"used"} and not names_a_gpu and measure != "time":
        return None
    if not words and not unit:
        return None
    for field, its_measure, names in _MEANINGS:
        is_named = any(words == set(name.split()) - {"-"} for name in names.split(", "))
        if is_named and measure in ("", its_measure):
            return field._replace(scale=field.scale * scale)
    return None


def columns_named(headings: Sequence[str]) -> list[Column] | None:
    """Return the columns, or None unless these are headings that name a reading of a GPU."""
    if any(_HAS_A_VALUE.search(heading) for heading in headings):
        return None
    columns = _without_host_readings([_column(heading) for heading in headings])
    if "memoryUtil" in headings and "load" in headings:  # GPUtil's names.
        columns[headings.index("load")] = _column("gpu_load")
    readings = [column for column in columns if column.is_a_reading]
    is_of_a_gpu = any(column.names_a_gpu and column.field for column in columns)
    if not readings or not (
        is_of_a_gpu or any("util" in each.heading.lower() for each in readings)
    ):
        return None
    return _numbered(columns)


def _without_host_readings(columns: list[Column]) -> list[Column]:
    """Beside the host's columns, a bare `mem_used` is a GPU's only if it follows a GPU's column."""
    of_the_host = [bool(_OF_THE_HOST.intersection(_words(column.heading))) for column in columns]
    named = {
        column.field.column.split("_")[0]
        for column in columns
        if column.field and column.names_a_gpu and not column.holds("memory_util_pct")
    }
    is_of_a_gpu = not any(of_the_host)
    kept = []
    for column, names_the_host in zip(columns, of_the_host, strict=True):
        if names_the_host or column.names_a_gpu:
            is_of_a_gpu = not names_the_host
        elif column.field and column.is_a_reading:
            has_a_namesake = any(of_the_host) and column.field.column.split("_")[0] in named
            if has_a_namesake or not is_of_a_gpu:
                column = column._replace(field=None)
        kept.append(column)
    return kept


def _numbered(columns: list[Column]) -> list[Column]:
    """Give each reading its GPU, where the GPUs stand side by side in a row."""
    utils = [column for column in columns if column.holds("util_pct")]
    if len(utils) > 1 and len({column.heading for column in utils}) == 1:
        seen: Counter[str] = Counter()
        for position, column in enumerate(columns):
            if column.is_a_reading:
                columns[position] = column._replace(gpu=seen[column.heading])
                seen[column.heading] += 1
    deciding = [column for column in columns if column.holds("util_pct")] or columns
    is_wide = any(column.gpu is not None for column in deciding)
    return [
        column._replace(field=None)
        if column.is_a_reading and is_wide != (column.gpu is not None)
        else column
        for column in columns
    ]


def has_times(columns: Sequence[Column]) -> bool:
    return any(each.holds(fields.TIME) or each.holds(fields.ELAPSED) for each in columns)


def lists_experiments(columns: Sequence[Column]) -> bool:
    """Return whether the headings are those of a table of results, with a row for each run."""
    words = {word for column in columns if not column.field for word in _words(column.heading)}
    counts_steps = bool(words & {"step", "iter", "iteration", "epoch"})
    return bool(words & _OF_AN_EXPERIMENT) and not counts_steps
