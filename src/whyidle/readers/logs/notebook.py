"""Takes the text that a Jupyter notebook's cells printed."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator

LARGEST_BYTES = 128 << 20

_START = re.compile(rb'\s*\{\s*"(?:cells|nbformat|metadata)"\s*:')


def is_a_notebook(head: bytes) -> bool:
    return bool(_START.match(head)) and b'"cell_type"' in head


def outputs(data: bytes) -> Iterator[bytes]:
    """Yield each output's text, after its cell's commands, which may name its columns."""
    texts: list[object] = []

    def keep_the_text(fields: dict[str, object]) -> object:
        if "output_type" in fields:
            return fields.get("text")
        if fields.get("cell_type") == "code" and isinstance(printed := fields.get("outputs"), list):
            commands = [
                line for line in _joined(fields.get("source")).split("\n") if line[:1] == "!"
            ]
            texts.extend([*commands, *printed])
        return None

    # If the file is cut short, the cells before the cut have been kept.
    with contextlib.suppress(ValueError):
        json.loads(data, object_hook=keep_the_text)
    for text in texts:
        yield _joined(text).encode(errors="replace") + b"\n"


def _joined(text: object) -> str:
    """Return a notebook's text, which is a string or a list of lines."""
    if isinstance(text, list):
        return "".join(map(str, text))
    return str(text or "")
