"""Shortens the GIL switch interval, so that the sampler gets the GIL promptly.

A thread that wants the GIL waits 5 ms before it asks. By then shorter Python work has ended, and
the sample would blame the next line that releases the GIL. The interval is shortened only while no
other thread is busy, when it makes no difference to the job.
"""

from __future__ import annotations

import functools
import os
import sys

SHORT_INTERVAL_S = (
    0.0000975  # No job would choose this value, so it shows that the setting is ours.
)

_get_interval_s = sys.getswitchinterval
_set_interval_s = sys.setswitchinterval
_jobs_own_s: float | None = None  # While it is overridden.


def _is_ours() -> bool:
    return _jobs_own_s is not None and abs(_get_interval_s() - SHORT_INTERVAL_S) < 1e-6


def shorten() -> None:
    """Shorten the interval. sys.getswitchinterval() still returns the job's own."""
    global _jobs_own_s
    if _get_interval_s() > 2 * SHORT_INTERVAL_S:
        _jobs_own_s = _get_interval_s()
        sys.getswitchinterval = _jobs_interval_s
        _set_interval_s(SHORT_INTERVAL_S)


def restore() -> None:
    global _jobs_own_s
    if _is_ours():
        _set_interval_s(_jobs_interval_s() + 5e-7)  # It is rounded down to microseconds.
    _jobs_own_s = None


@functools.wraps(_get_interval_s)
def _jobs_interval_s() -> float:
    own_s = _jobs_own_s
    if own_s is not None and _is_ours():
        return own_s
    return _get_interval_s()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=restore)
