"""Looks up values in decoded JSON whose shape cannot be trusted."""

from __future__ import annotations

from typing import Any


def value_at(fields: Any, path: str) -> Any:
    """Return the value at a dotted path, such as "meta.world_size", or None if there is none."""
    for name in path.split("."):
        if not isinstance(fields, dict):
            return None
        fields = fields.get(name)
    return fields
