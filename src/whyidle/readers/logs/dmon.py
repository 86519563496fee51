"""Reads `nvidia-smi dmon` and `dcgmi dmon`, which print columns under a heading."""

from __future__ import annotations

import re
from collections.abc import Sequence

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.readers.logs import fields
from whyidle.readers.logs.fields import DCGM, DMON, Field
from whyidle.readers.logs.rows import Readings

DMON_HEADER = re.compile(r"^\W*(?:date\W+)?(?:time\W+)?gpu\W.*\b(?:sm|pwr|fb|pclk|gract)\b", re.I)
DCGMI_HEADER = re.compile(r"^\W*(?:entity|gpu)\b.*\b(?-i:[A-Z]{5,})\b", re.IGNORECASE)

_ENTITY = re.compile(r"\s*(?:(GPU(?:-C?I)?)\s+)?(\d+)\s(.*)")


def split_words(line: str) -> list[str]:
    """Return a line's cells, split at spaces or at the delimiter that a spreadsheet put in."""
    separators = '[,"]+'
    if re.search(r"[\s;]", line.strip()):
        separators = r'[\s;"]+'
    return [word for word in re.split(separators, line.strip().rstrip(",")) if word.strip("#")]


def _dmon_columns(words: Sequence[str]) -> list[Field | None]:
    return [DMON.get(word.lstrip("#").lower()) for word in words]


def read_dmon(lines: list[str], layout: Layout) -> Log:
    header = next(filter(DMON_HEADER.match, lines), None)  # Rows may come before it.
    words: Sequence[str] = layout.columns
    if header:
        words = split_words(header)
    if "pid" in words:
        raise UnreadableError("nvidia-smi pmon lists processes; log the GPUs with nvidia-smi dmon")
    columns = _dmon_columns(words)
    readings = Readings("an nvidia-smi dmon log")
    for number, line in enumerate(lines, 1):
        cells = split_words(line)
        if DMON_HEADER.match(line):
            columns = _dmon_columns(cells)
        elif cells and cells[0][0].isdigit():
            is_torn = number == len(lines) > 1 and len(line.rstrip()) < len(lines[-2].rstrip())
            if len(cells) == len(columns) and not (is_torn and line.startswith(" ")):
                readings.add(number, zip(columns, cells, strict=True))
            else:
                readings.garbled_lines.append(number)
    return readings.log()


def read_dcgmi(lines: list[str], layout: Layout) -> Log:
    columns: list[Field | None] = []
    cards = Readings("a dcgmi dmon log")
    instances = Readings("a dcgmi dmon log of MIG instances")
    for number, line in enumerate([next(filter(DCGMI_HEADER.match, lines)), *lines]):
        if DCGMI_HEADER.match(line):
            names = (re.sub("^dcgm_fi_(dev|prof)_", "", word.lower()) for word in split_words(line))
            columns = [DCGM.get(name) for name in names][1:]
            continue
        row = _ENTITY.match(line)
        if not row:
            continue
        entity, index, values = row.groups()
        readings = cards if entity in (None, "GPU") else instances
        cells = values.split()
        if len(cells) == len(columns):
            readings.add(number, [(Field(fields.INDEX), index), *zip(columns, cells, strict=True)])
        else:
            readings.garbled_lines.append(number)
    if not any(columns):
        raise UnreadableError("a dcgmi dmon log with no field of use; add -e 203,1002,155")
    if len(instances) and not len(cards):
        return instances.log()
    return cards.log()
