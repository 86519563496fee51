"""Reads JSON whose size and shape cannot be trusted."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from whyidle.readers.stream import InputFile

# Decoded, a container takes about 100 bytes and a value 40, however few they took in the file.
MAX_CONTAINERS = 2_000_000
MAX_VALUES = 20_000_000
MAX_LEVELS = 200  # Python's own decoder and encoder stop at about 1,000.

_STRING = re.compile(rb'"[^"\n]*["\n]')  # Once its escapes are gone. A torn one ends with its line.
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{}]")
_LEVEL_CHANGES = bytes.maketrans(b"[{}]", b"\x01\x01\xff\xff")


def whole_json(file: InputFile, what: str, largest_bytes: int) -> bytes:
    """Return the text of a file that is decoded at once, unless that would take too much memory."""
    chunks = []
    container_count = 0
    value_count = 0
    level = 0
    unfinished = b""
    for chunk in file.chunks(what, largest_bytes):
        structure, unfinished = _without_strings(unfinished + chunk)
        changes = np.frombuffer(structure.translate(_LEVEL_CHANGES, _NO_BRACKETS), np.int8)
        if level + changes.cumsum().max(initial=0) > MAX_LEVELS:
            raise file.error(f"over the limit of {MAX_LEVELS} levels of nesting for {what}")
        level += int(changes.sum())
        container_count += int(np.count_nonzero(changes > 0))
        value_count += structure.count(b",")
        if container_count > MAX_CONTAINERS:
            raise file.error(f"over the limit of {MAX_CONTAINERS:,} objects for {what}")
        if value_count > MAX_VALUES:
            raise file.error(f"over the limit of {MAX_VALUES:,} values for {what}")
        chunks.append(chunk)
    return b"".join(chunks)


def _without_strings(text: bytes) -> tuple[bytes, bytes]:
    """Return what stands outside strings, and the quote and backslash that are still open."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure, unfinished, _ = _STRING.sub(b"", text).partition(b'"')
    if text.endswith(b"\\"):
        unfinished += b"\\"
    return structure, unfinished


def value_at(fields: Any, path: str) -> Any:
    """Return the value at a dotted path, such as "meta.world_size", or None if there is none."""
    for name in path.split("."):
        if not isinstance(fields, dict):
            return None
        fields = fields.get(name)
    return fields
