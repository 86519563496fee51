"""Reads a saved `final_summary.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import cast

from whyidle.model.report import SCHEMA_VERSION, Report
from whyidle.model.run import UnreadableError

LARGEST_BYTES = 64 << 20


def read_summary(path: Path) -> Report:
    import msgspec  # Here, so that running a job does not pay for the import.

    foreign = f"{path}: neither a run folder nor a whyidle summary"
    with path.open("rb") as file:
        data = file.read(LARGEST_BYTES + 1)
    if len(data) > LARGEST_BYTES:
        raise UnreadableError(f"{foreign} (larger than {LARGEST_BYTES >> 20} MiB)")
    if not data.strip():
        raise UnreadableError(f"{path}: the file is empty")
    try:
        fields = json.loads(data, parse_constant=lambda _: None)  # Detects UTF-16 and a BOM.
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"{foreign} (not JSON: {error})") from None
    version = fields.get("schema_version") if isinstance(fields, dict) else None
    if version is None or "verdict" not in fields:
        raise UnreadableError(foreign)
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise UnreadableError(f"{path}: written by a newer whyidle (schema {version}); upgrade")
    try:
        msgspec.convert(fields, Report)
    except msgspec.ValidationError as error:
        raise UnreadableError(f"{path}: the summary is damaged ({error})") from None
    return cast(Report, fields)
