"""What the tests of `tune` share."""

import os
import tempfile

import pytest

from whyidle.tune.sandbox import landlock
from whyidle.tune.sandbox.guards import Guards, why_unavailable

FULL_LOCK = Guards(True, landlock.is_available(), has_own_network=True, is_offline=True)
with tempfile.TemporaryDirectory() as _scratch:
    _refusal = why_unavailable(FULL_LOCK, os.path.realpath(_scratch))
needs_the_lock = pytest.mark.skipif(bool(_refusal), reason=f"needs namespaces ({_refusal})")
BEST_LOCK = Guards(is_offline=True) if _refusal else FULL_LOCK


def state(folder):
    """Every entry's mode, time and contents."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }
