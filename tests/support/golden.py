"""Compares a report with the one that is kept in tests/golden. `make golden` rewrites those."""

import json
import os
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "golden"


def rounded(value):
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{round(value, 6):.4g}")
    return value


def as_json(value):
    return json.dumps(rounded(value), indent=1, sort_keys=True) + "\n"


def assert_golden(name, text):
    path = FOLDER / name
    if os.environ.get("WHYIDLE_WRITE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert text == path.read_text(), "if the change is meant, run `make golden` and say why"
