"""Public recordings from real GPUs. They are other people's, so they lie beside the project."""

import json
import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ.get("WHYIDLE_CORPUS") or Path(__file__).parents[3] / "shared/corpus")
MANIFEST = CORPUS / "manifest.json"

needs_the_corpus = pytest.mark.skipif(not MANIFEST.exists(), reason="needs the corpus")


def entries(*prefixes):
    files = json.loads(MANIFEST.read_text())["files"] if MANIFEST.exists() else []
    return [entry for entry in files if entry["file"].startswith(prefixes)]
