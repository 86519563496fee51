"""Tells a run's own processes from later jobs that inherited its environment.

sbatch, nohup and tmux all pass the environment on, and what they start may come days later.
"""

from __future__ import annotations

import contextlib
import os

VARIABLE = "WHYIDLE_LAUNCHER"

_SCHEDULER_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
# The four lines that `describe` made. Read once, since the job may change its environment.
_launcher = os.environ.get(VARIABLE, "").split("\n", 3)


def describe(end_marker: os.PathLike[str]) -> str:
    """Return the variable's value for this launcher, which makes `end_marker` when its job ends."""
    return "\n".join([str(os.getpid()), _pid_space(), _allocation(), os.fspath(end_marker)])


def is_a_later_job() -> bool:
    """Return whether the launcher has gone, or a scheduler started this as another job."""
    if len(_launcher) < 4:
        return False
    pid, pid_space, allocation, _ = _launcher
    if allocation and _allocation() not in ("", allocation):
        return True
    if pid_space != _pid_space():
        return run_has_ended()
    # Unlike the end marker, this detects a killed launcher, and never waits for a stalled disk.
    try:
        os.kill(int(pid), 0)
    except PermissionError:
        return False
    except OSError:
        return True
    return False


def run_has_ended() -> bool:
    """Return whether the launcher has seen the job end. Nothing may be added to the run then."""
    return len(_launcher) == 4 and os.path.exists(_launcher[3])


def leave() -> None:
    """Forget an inherited launcher, before this process starts a run of its own."""
    _launcher.clear()


def _pid_space() -> str:
    """Return the host and the PID namespace, within which a process id has a meaning."""
    namespace = ""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{os.uname().nodename} {namespace}"


def _allocation() -> str:
    """Return the scheduler's job id, or an empty string outside a scheduler."""
    return next(filter(None, map(os.environ.get, _SCHEDULER_IDS)), "")
