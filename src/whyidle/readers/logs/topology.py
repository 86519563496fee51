"""Reads the matrix of `nvidia-smi topo -m`."""

from __future__ import annotations

import re

from whyidle.model.log import Layout, Log
from whyidle.model.report import Topology
from whyidle.model.run import UnreadableError

HEADER = re.compile(r"^\s*(?:\[4m)?GPU0\s.*CPU Affinity")

_ROW = re.compile(r"\s*GPU(\d{1,4})\s+(.*)")
_LINK = re.compile(r"X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC|C2C")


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
            if gpu < other and _LINK.fullmatch(cell):
                links[f"{gpu}-{other}"] = cell
        cores[str(gpu)] = next((cell for cell in cells if cell[0].isdigit()), None)
    return Log("nvidia-smi's topology", topology=Topology(links=links, cpu_affinity=cores))
