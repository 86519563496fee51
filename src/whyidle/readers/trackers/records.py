"""Reads an export in JSON: wandb-events.jsonl, a saved history, or a reply of MLflow's API."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from whyidle.errors import UnreadableError
from whyidle.readers.json_values import MAX_CONTAINERS
from whyidle.readers.trackers.export import Export, Run, headings_of

# The deepest that rows lie in what people save: a list of runs, each with its streams.
MAX_DEPTH = 6
LONGEST_RUN_NAME_CHARS = 200


def read_document(text: str, export: Export) -> None:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise UnreadableError(f"system metrics in JSON that is damaged ({error})") from None
    _add(document, export, 1, None, MAX_DEPTH)


def read_json_lines(lines: Iterable[str], export: Export) -> None:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                _add(json.loads(line), export, number, None, MAX_DEPTH)
            except UnreadableError:  # It is over a limit, and no garbled line.
                raise
            except (ValueError, RecursionError):
                export.garbled_lines.append(number)


def is_json_lines(text: str) -> bool:
    first, _, rest = text.lstrip().partition("\n")
    return first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(("{", "["))


def _add(value: Any, export: Export, line: int, run: Run | None, depth: int) -> None:
    if not depth:
        return
    if isinstance(value, list):
        for item in value:
            _add(item, export, line, run, depth - 1)
    elif isinstance(value, dict):
        _add_object(value, export, line, run, depth)


def _add_object(
    members: dict[str, Any], export: Export, line: int, run: Run | None, depth: int
) -> None:
    headings = headings_of(tuple(members))
    nested = {key: value for key, value in members.items() if isinstance(value, (dict, list))}
    if headings.metrics or headings.is_long:
        rows = [members]
        if nested.keys() & {*headings.metrics, headings.roles.get("value")}:
            rows = _rows_of_columns(members, nested)
        for row in rows:
            export.add_row(line, row, run)
        return
    if isinstance(members.get("columns"), list) and isinstance(members.get("data"), list):
        names = [str(name) for name in members["columns"]]  # pandas' orient="split"
        for cells in members["data"]:
            if isinstance(cells, list):
                export.add_row(line, dict(zip(names, cells, strict=False)), run)
        return
    own = [members.get(headings.roles.get(role, "")) for role in ("run_name", "run_id")]
    name, identifier = (part if isinstance(part, str) else "" for part in own)
    for key, value in nested.items():
        if key in ("summary", "config"):  # Last values, beside the history.
            continue
        inner = run
        if name or identifier:
            inner = Run(name, identifier)
        elif len(nested) > 1:  # Each of several histories is a run's, under its name.
            inner = Run(f"{run.name[-LONGEST_RUN_NAME_CHARS:]}/{key}" if run else key)
        _add(value, export, line, inner, depth - 1)


def _rows_of_columns(members: dict[str, Any], columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of an object with a list for each column, or pandas' object by index."""
    roles = headings_of(tuple(members)).roles.values()
    shared = {key: members[key] for key in roles if key not in columns}
    rows: dict[object, dict[str, Any]] = {}
    for name, column in columns.items():
        cells = column.items() if isinstance(column, dict) else enumerate(column)
        for index, cell in cells:
            if max(len(rows), len(column)) > MAX_CONTAINERS:  # Each row becomes an object.
                raise UnreadableError(f"over the limit of {MAX_CONTAINERS:,} rows for JSON")
            if isinstance(cell, dict):  # Each metric has a history of its own.
                rows[name, index] = {**shared, **cell, "key": name}
            else:
                rows.setdefault(index, dict(shared))[name] = cell
    return list(rows.values())
