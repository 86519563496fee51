"""Reads a saved `final_summary.json`, written by whyidle or by TraceML."""

from __future__ import annotations

import json
from typing import cast

from whyidle.model.log import TraceMLSummary
from whyidle.model.summary import SCHEMA_VERSION, Report
from whyidle.readers.json_values import value_at, whole_json
from whyidle.readers.stream import InputFile
from whyidle.readers.traceml import is_traceml_summary, read_traceml
from whyidle.readers.upgrade import upgrade_summary

LARGEST_BYTES = 64 << 20


def _parse_bounded_float(text: str) -> float:
    value = float(text)
    if not abs(value) < 1e150:
        raise ValueError(f"{text[:20]} is out of range")
    if abs(value) < 1e-150:  # A ratio with it would overflow.
        return 0.0
    return value


def _parse_bounded_int(text: str) -> int:
    _parse_bounded_float(text)
    return int(text)


def read_summary(file: InputFile) -> Report | TraceMLSummary:
    """Return the summary. One of whyidle's is upgraded to the current schema, and validated."""
    import msgspec  # Here, so that running a job does not pay for the import.

    data = whole_json(file, "a summary", LARGEST_BYTES)
    try:
        fields = json.loads(
            data,
            parse_constant=lambda _: None,
            parse_float=_parse_bounded_float,
            parse_int=_parse_bounded_int,
        )
    except ValueError as error:
        raise file.error(f"the summary is damaged (not JSON: {error})") from None
    if is_traceml_summary(fields):
        return read_traceml(fields)
    version = value_at(fields, "schema_version")
    if version is None or "verdict" not in fields:
        raise file.error("JSON, but neither a profiler trace nor a whyidle summary")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise file.error(f"written by a newer whyidle (schema {version}); upgrade")
    fields = upgrade_summary(fields)
    try:
        msgspec.convert(fields, Report)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise file.error(f"the summary is damaged ({error})") from None
    return cast(Report, fields)
