"""Reads the table that `nvidia-smi` prints and the XML of `-q -x`, once or in a loop."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.model.summary import Topology
from whyidle.readers.logs.fields import QUERY, Field
from whyidle.readers.logs.rows import Readings

HEADER = re.compile(r"^\s*(?:\[4m)?GPU0\s.*CPU Affinity")

_ROW = re.compile(r"\s*GPU(\d{1,4})\s+(.*)")
_TOPOLOGY_LINK = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC|C2C")


def read_topology(lines: list[str], layout: Layout) -> Log:
    rows = {}
    for line in lines:
        if not HEADER.match(line) and (row := _ROW.match(line)):
            rows[int(row[1])] = row[2].split()
    if not rows:
        raise UnreadableError("nvidia-smi's topology with no GPU")
    links, cores = {}, {}
    for gpu, cells in rows.items():
        for other, cell in zip(rows, cells, strict=False):
            if gpu < other and _TOPOLOGY_LINK.fullmatch(cell):
                links[f"{gpu}-{other}"] = cell
        cores[str(gpu)] = next((cell for cell in cells if cell[0].isdigit()), None)
    return Log("nvidia-smi's topology", topology=Topology(links=links, cpu_affinity=cores))


TABLE_TITLE = re.compile(r"NVIDIA-SMI\s+\S+.*Version|Pwr:Usage/Cap")
XML_ROOT = re.compile("<nvidia_smi_log>")

_CTIME = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}")
_CARD = re.compile(r"\|\s*(\d+)\s+([^|]*?)\s+(?:On|Off|WDDM|TCC|MCDM|N/A)\s*\|\s*(\S+)")
_FIGURES = re.compile(
    r"\|\s*\S+\s+(?P<temperature_gpu>\S+)\s+\S+\s+"
    r"(?P<power_draw>N/A|[^\s/]+)\s*/\s*(?P<power_limit>[^\s|]+)\s*\|\s*"
    r"(?:(?P<memory_used>N/A|[^\s/]+)\s*/\s*(?P<memory_total>[^\s|]+)|[^|]*?)\s*\|\s*"
    r"(?P<utilization_gpu>\S+%|N/A|ERR!)"
)

_GPU_ELEMENT = re.compile(r"<timestamp>([^<]*)|(<gpu[ >])|</gpu>")
_LINK = "pci/pci_gpu_link_info/"
_PATHS = {
    "product_name": "name",
    "uuid": "uuid",
    "utilization/gpu_util": "utilization_gpu",
    "utilization/memory_util": "utilization_memory",
    "fb_memory_usage/used": "memory_used",
    "fb_memory_usage/total": "memory_total",
    "temperature/gpu_temp": "temperature_gpu",
    "clocks/sm_clock": "clocks_sm",
    "clocks/mem_clock": "clocks_mem",
    "max_clocks/sm_clock": "clocks_max_sm",
    _LINK + "pcie_gen/current_link_gen": "pcie_link_gen_current",
    _LINK + "pcie_gen/max_link_gen": "pcie_link_gen_max",
    _LINK + "link_widths/current_link_width": "pcie_link_width_current",
    _LINK + "link_widths/max_link_width": "pcie_link_width_max",
    **{
        f"{group}/{tag}": name
        for group in ("gpu_power_readings", "power_readings")
        for name, tags in (
            ("power_draw", "power_draw average_power_draw instant_power_draw"),
            ("power_limit", "enforced_power_limit current_power_limit power_limit"),
            ("power_default_limit", "default_power_limit"),
        )
        for tag in tags.split()
    },
}


def read_table(lines: list[str], layout: Layout) -> Log:
    readings, when = Readings("nvidia-smi's table"), ""
    for number, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if stamp := _CTIME.search(line):
            when = stamp[0]
        elif card := _CARD.search(line):
            if figures := _FIGURES.search(below):
                cells = {"index": card[1], "name": card[2], "time": when, **figures.groupdict("")}
                readings.add(number, ((QUERY[name], cell) for name, cell in cells.items()))
            else:
                readings.garbled_lines.append(number + 1)
    return readings.log()


def read_xml(lines: list[str], layout: Layout) -> Log:
    """A loop writes one document after another, so each card's element is parsed by itself."""
    text, readings = "\n".join(lines), Readings("nvidia-smi's XML")
    when, start, line, counted_to = "", None, 1, 0
    for found in _GPU_ELEMENT.finditer(text):
        line, counted_to = line + text.count("\n", counted_to, found.start()), found.start()
        if found[1]:
            when = found[1]
        elif found[2]:
            start = found.start()
        elif start is not None:
            try:
                # With no DOCTYPE in it, it can define no entity to expand.
                card = ElementTree.fromstring(text[start : found.end()])
                readings.add(line, [(QUERY["time"], when), *_cells(card)])
            except ElementTree.ParseError:
                readings.garbled_lines.append(line)
            start = None
    if start is not None and not len(readings):
        raise UnreadableError("nvidia-smi's XML, cut short within its first GPU")
    readings.garbled_lines += [] if start is None else [line]
    return readings.log()


def _cells(card: ElementTree.Element) -> Iterator[tuple[Field | None, str]]:
    yield QUERY["pci_bus_id"], card.get("id", "")
    for path, name in _PATHS.items():
        text = (card.findtext(path) or "").strip()
        # A value that the driver cannot give is a sentence.
        yield QUERY[name], text if name in ("name", "uuid") or text[:1].isdigit() else ""
    for group in ("clocks_event_reasons", "clocks_throttle_reasons"):
        for reason in card.iterfind(f"{group}/*"):
            yield (
                QUERY.get(reason.tag.replace("_reason_", "_reasons_")),
                (reason.text or "").strip(),
            )
