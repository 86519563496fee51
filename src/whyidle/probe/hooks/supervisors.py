"""Which rank torchrun or mp.spawn saw fail first. A killed process cannot say so itself."""

from __future__ import annotations

import re
import sys
from typing import Any

from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import follow
from whyidle.probe.import_hook import when_imported
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

_ELASTIC = "torch.distributed.elastic.multiprocessing.errors"

_guard = Guard("which rank failed")


def _note(pid: int, returncode: int, traceback: str = "") -> None:
    places = re.findall(r'^  File "(.+)", line (\d+)', traceback, re.MULTILINE)
    lines = [f"{file}:{line}" for file, line in places if frames.library_of(file) is None]
    errors = re.findall(r"^(?:\w+\.)*(\w+(?:Error|Exception))\b", traceback, re.MULTILINE)
    where, error = (found[-1] if found else None for found in (lines, errors))
    recorder.note("failure", pid=pid, returncode=returncode, error=error, where=where)
    recorder.flush()


def _of_torchrun(failure: Any) -> None:
    _note(failure.pid, failure.exitcode)


def _of_spawn(error: Any) -> None:
    _note(getattr(error, "error_pid", None) or error.pid, getattr(error, "exit_code", 1), error.msg)


def _follow_torchrun() -> None:
    follow(sys.modules[_ELASTIC].ProcessFailure, "__post_init__", _guard, _of_torchrun)


def install() -> None:
    when_imported(_ELASTIC, lambda _: _guard.run(_follow_torchrun))
    spawn = sys.modules["torch.multiprocessing.spawn"]
    for kind in (spawn.ProcessExitedException, spawn.ProcessRaisedException):
        follow(kind, "__init__", _guard, _of_spawn)
