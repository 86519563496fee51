"""Reads dcgm-exporter's metrics: one scrape, or several in a row."""

from __future__ import annotations

import re

from whyidle.model.log import Layout, Log
from whyidle.readers.logs import fields
from whyidle.readers.logs.fields import DCGM, Field
from whyidle.readers.logs.rows import Readings

METRIC = re.compile(r"^\s*dcgm_fi_(?:dev|prof)_(\w+)", re.IGNORECASE)

_LABELS = {
    "gpu": fields.INDEX,
    "uuid": fields.UUID,
    "modelname": fields.NAME,
    "hostname": fields.HOST,
    "gpu_i_id": fields.BUS,  # Tells a card's MIG instances apart.
}


def read_exporter(lines: list[str], layout: Layout) -> Log:
    from prometheus_client.parser import text_string_to_metric_families

    readings = Readings("dcgm-exporter's metrics")
    scrapes: dict[tuple[str, ...], dict[str, tuple[Field, str]]] = {}  # By card, then by metric.
    first_pods: dict[tuple[tuple[str, ...], str], object] = {}
    for number, line in enumerate(lines, 1):
        metric = METRIC.match(line)
        if not metric:
            continue
        field = DCGM.get(metric[1].lower())
        if not field:
            continue
        try:
            (family,) = text_string_to_metric_families(line)
            (sample,) = family.samples
        except (ValueError, IndexError):
            readings.garbled_lines.append(number)
            continue
        labels = {name.lower(): value for name, value in sample.labels.items()}
        identity = {name: (Field(column), labels.get(name, "")) for name, column in _LABELS.items()}
        card = tuple(cell for _, cell in identity.values())
        # A shared card has a series for each pod. Read the first pod's; its repeat is a new scrape.
        if first_pods.setdefault((card, metric[1]), labels.get("pod")) != labels.get("pod"):
            continue
        if metric[0] in scrapes.get(card, ()):
            readings.add(number, scrapes.pop(card).values())
        cells = scrapes.setdefault(card, identity)
        cells[metric[0]] = field, repr(float(sample.value))
        if sample.timestamp:
            cells[fields.TIME] = Field(fields.TIME), str(float(sample.timestamp))
    for cells in scrapes.values():
        readings.add(len(lines), cells.values())
    return readings.log()
