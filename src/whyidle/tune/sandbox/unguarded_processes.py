"""Notices a Python that a trial started without the probe, and so without its guards."""

from __future__ import annotations

import contextlib
import itertools
import os
import re

import psutil

from whyidle.launch.command import BOOT

_SKIPS_THE_PROBE = re.compile(r"-[bBdiOPqsuvx]*[EIS]\w*")


def has_unguarded_python(pid: int) -> bool:
    """Return whether a Python without the probe runs under this process.

    The processes that a guarded Python starts for its own purposes are not examined.
    """
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.Error):
                if not os.path.basename(child.exe()).startswith("python"):
                    if has_unguarded_python(child.pid):
                        return True
                elif _lacks_the_probe(child.cmdline(), child.environ()):
                    return True
    return False


def _lacks_the_probe(command: list[str], environment: dict[str, str]) -> bool:
    # Until it has started the job, the supervisor's child has the supervisor's command line. A
    # process that has renamed itself shows no environment.
    is_supervisor = any("whyidle.tune.sandbox.supervisor" in word for word in command)
    if is_supervisor or not environment or len(command) < 2:
        return False
    options = itertools.takewhile(lambda word: word.startswith("-"), command[1:])
    has_probe_on_path = BOOT in environment.get("PYTHONPATH", "").split(os.pathsep)
    return not has_probe_on_path or any(map(_SKIPS_THE_PROBE.fullmatch, options))
