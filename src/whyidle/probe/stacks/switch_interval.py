"""Has the interpreter hand the GIL to the sampler promptly.

A thread that wants the GIL waits 5 ms before it asks. By then shorter Python work has ended, and
the sample would blame the next line that lets the GIL go. The wait is cut only while no other
thread is busy, when it makes no difference to the job.
"""

from __future__ import annotations

import functools
import os
import sys

PROMPT_S = 0.0000975  # No job would choose it.

_get, _set = sys.getswitchinterval, sys.setswitchinterval
_jobs_own_s: float | None = None  # While it is overridden.


def _is_ours() -> bool:
    return _jobs_own_s is not None and abs(_get() - PROMPT_S) < 1e-6


def hasten() -> None:
    global _jobs_own_s
    if _get() > 2 * PROMPT_S:
        _jobs_own_s = _get()
        sys.getswitchinterval = _as_the_job_set_it
        _set(PROMPT_S)


def restore() -> None:
    global _jobs_own_s
    if _is_ours():
        _set(_as_the_job_set_it() + 5e-7)  # It is rounded down to microseconds.
    _jobs_own_s = None


@functools.wraps(_get)
def _as_the_job_set_it() -> float:
    own_s = _jobs_own_s
    return own_s if own_s is not None and _is_ours() else _get()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=restore)
