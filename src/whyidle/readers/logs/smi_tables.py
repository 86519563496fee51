"""Reads nvidia-smi's snapshots: its default table, the XML of `-q -x`, and `topo -m`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout, Log
from whyidle.model.summary import Topology
from whyidle.readers.logs.fields import QUERY, Field
from whyidle.readers.logs.rows import Readings

TABLE_TITLE = re.compile(r"NVIDIA-SMI\s+\S+.*Version|Pwr:Usage/Cap")
XML_ROOT = re.compile("<nvidia_smi_log>")
TOPOLOGY_HEADER = re.compile(r"^\s*(?:\[4m)?GPU0\s.*CPU Affinity")

_TOPOLOGY_ROW = re.compile(r"\s*GPU(\d{1,4})\s+(.*)")
_TOPOLOGY_LINK = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC|C2C")

_CTIME = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}")
_CARD = re.compile(r"\|\s*(\d+)\s+([^|]*?)\s+(?:On|Off|WDDM|TCC|MCDM|N/A)\s*\|\s*(\S+)")
_FIGURES = re.compile(
    r"\|\s*\S+\s+(?P<temperature_gpu>\S+)\s+\S+\s+"
    r"(?P<power_draw>N/A|[^\s/]+)\s*/\s*(?P<power_limit>[^\s|]+)\s*\|\s*"
    r"(?:(?P<memory_used>N/A|[^\s/]+)\s*/\s*(?P<memory_total>[^\s|]+)|[^|]*?)\s*\|\s*"
    r"(?P<utilization_gpu>\S+%|N/A|ERR!)"
)

_XML_TAG = re.compile(r"<timestamp>(?P<time>[^<]*)|(?P<opening><gpu[ >])|</gpu>")
_LINK = "pci/pci_gpu_link_info/"
_XML_PATHS = {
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
    """Return the readings in one or more of the tables that plain `nvidia-smi` prints."""
    readings = Readings("nvidia-smi's table")
    when = ""
    for number, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        timestamp = _CTIME.search(line)
        if timestamp:
            when = timestamp[0]
            continue
        card = _CARD.search(line)
        if not card:
            continue
        figures = _FIGURES.search(below)
        if figures:
            cells = {"index": card[1], "name": card[2], "time": when, **figures.groupdict("")}
            readings.add(number, ((QUERY[name], cell) for name, cell in cells.items()))
        else:
            readings.garbled_lines.append(number + 1)
    return readings.log()


def read_xml(lines: list[str], layout: Layout) -> Log:
    """Return the readings in the output of `nvidia-smi -q -x`.

    A loop writes one document after another, so each <gpu> element is parsed by itself.
    """
    text = "\n".join(lines)
    readings = Readings("nvidia-smi's XML")
    when = ""
    element_start = None
    line = 1
    counted_to = 0
    for tag in _XML_TAG.finditer(text):
        line += text.count("\n", counted_to, tag.start())
        counted_to = tag.start()
        if tag["time"]:
            when = tag["time"]
        elif tag["opening"]:
            element_start = tag.start()
        elif element_start is not None:
            try:
                # With no DOCTYPE in it, it can define no entity to expand.
                card = ElementTree.fromstring(text[element_start : tag.end()])
                readings.add(line, [(QUERY["time"], when), *_xml_cells(card)])
            except ElementTree.ParseError:
                readings.garbled_lines.append(line)
            element_start = None
    if element_start is not None:
        if not len(readings):
            raise UnreadableError("nvidia-smi's XML, cut short within its first GPU")
        readings.garbled_lines.append(line)
    return readings.log()


def _xml_cells(card: ElementTree.Element) -> Iterator[tuple[Field | None, str]]:
    yield QUERY["pci_bus_id"], card.get("id", "")
    for path, name in _XML_PATHS.items():
        text = (card.findtext(path) or "").strip()
        if name not in ("name", "uuid") and not text[:1].isdigit():
            text = ""  # In place of a value that it cannot give, the driver writes a sentence.
        yield QUERY[name], text
    for group in ("clocks_event_reasons", "clocks_throttle_reasons"):
        for reason in card.iterfind(f"{group}/*"):
            field = QUERY.get(reason.tag.replace("_reason_", "_reasons_"))
            yield field, (reason.text or "").strip()


def read_topology(lines: list[str], layout: Layout) -> Log:
    """Return the links between GPUs, and each GPU's CPU affinity, from `nvidia-smi topo -m`."""
    rows = {}
    for line in lines:
        row = _TOPOLOGY_ROW.match(line)
        if row and not TOPOLOGY_HEADER.match(line):
            rows[int(row[1])] = row[2].split()
    if not rows:
        raise UnreadableError("nvidia-smi's topology with no GPU")
    links = {}
    cores = {}
    for gpu, cells in rows.items():
        for other, cell in zip(rows, cells, strict=False):
            if gpu < other and _TOPOLOGY_LINK.fullmatch(cell):
                links[f"{gpu}-{other}"] = cell
        cores[str(gpu)] = next((cell for cell in cells if cell[0].isdigit()), None)
    return Log("nvidia-smi's topology", topology=Topology(links=links, cpu_affinity=cores))
