"""Notices a Python that a trial started without the probe, and so without its guards."""

from __future__ import annotations

import contextlib
import itertools
import os
import re

import psutil

from whyidle.launch.command import BOOT

_SKIPS_THE_PROBE = re.compile(r"-[bBdiOPqsuvx]*[EIS]\w*")


def unguarded_python_under(pid: int) -> bool:
    """What a guarded Python starts for its own ends is left to it."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children():
            with contextlib.suppress(psutil.Error):
                if not os.path.basename(child.exe()).startswith("python"):
                    if unguarded_python_under(child.pid):
                        return True
                elif _lacks_the_probe(child.cmdline(), child.environ()):
                    return True
    return False


def _lacks_the_probe(command: list[str], environment: dict[str, str]) -> bool:
    # The keeper's child is the keeper until it has started the job. A process that has renamed
    # itself shows no environment.
    is_the_keeper = any("whyidle.tune.sandbox.supervisor" in word for word in command)
    if is_the_keeper or not environment or len(command) < 2:
        return False
    options = itertools.takewhile(lambda word: word.startswith("-"), command[1:])
    has_the_path = BOOT in environment.get("PYTHONPATH", "").split(os.pathsep)
    return not has_the_path or any(map(_SKIPS_THE_PROBE.fullmatch, options))
