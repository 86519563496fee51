"""Builds the command lines that start a job, and whyidle's own helper processes."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
import sys
from pathlib import Path

from whyidle import probe
from whyidle.masking import may_name_a_job

# On a job's PYTHONPATH, the sitecustomize in this folder starts the probe.
BOOT = str(Path(probe.__file__).with_name("boot"))
_TORCHRUN = "torch.distributed.run"
_LAUNCHERS = (_TORCHRUN, "torch.distributed.launch", "accelerate.commands.launch")


def torchrun_command(options: dict[str, str], job_args: list[str]) -> list[str]:
    """Return the command that starts the job under torchrun, with torchrun's options by name."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    if options.get("nnodes", "1") == "1" and not any("master" in name for name in options):
        flags += ["--standalone", "--local-addr=127.0.0.1"]  # On a free port.
    if job_args[0] == "--":
        job_args = ["--no-python", *job_args[1:]]
    elif _is_a_program(job_args[0]):
        job_args = ["--no-python", *job_args]
    elif job_args[0].startswith("-") and job_args[0] != "-m":  # One of Python's, such as -u.
        job_args = ["--no-python", job_python(), "-u", *job_args]
    return [job_python(), "-m", _TORCHRUN, *flags, *job_args]


def job_command(job_args: list[str]) -> list[str]:
    """Return the job's command. Its arguments go to Python, unless they are a whole command."""
    if job_args[0] == "--":
        return job_args[1:]
    if _is_a_program(job_args[0]):
        return job_args
    return [job_python(), *job_args]


def _is_a_program(word: str) -> bool:
    if word.startswith("-") or word.endswith((".py", ".pyz", ".pyc")) or not shutil.which(word):
        return False
    return os.sep in word or not os.path.exists(word)


def is_script_missing(job_args: list[str]) -> bool:
    script = job_args[0]
    if script.startswith("-"):
        return False
    is_in_an_archive = any(map(os.path.isfile, Path(script).parents))
    return not (os.path.exists(script) or is_in_an_archive or _is_a_program(script))


def job_python() -> str:
    """Return the Python that runs the job. Under pipx, whyidle's own does not have torch."""
    if importlib.util.find_spec("torch") is not None:
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def job_name(command: list[str]) -> str:
    """Return the name of the script or module that a command runs, or else of its program."""
    for before, word in itertools.pairwise(command):
        is_a_module = before == "-m" and word not in _LAUNCHERS
        is_a_script = word.endswith((".py", ".sh")) and len(word.split()) == 1
        if (is_a_module or is_a_script) and may_name_a_job(word):
            return os.path.basename(word)
    return os.path.basename(command[0])


def own_python(module: str, *arguments: str) -> list[str]:
    """Return the command that calls `main` of one of whyidle's modules in a new process.

    No file in the working directory, and no `sitecustomize`, can get in its way.
    """
    path = [entry for entry in sys.path if os.path.abspath(entry) != os.getcwd()]
    path.append(str(Path(probe.__file__).parents[2]))
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-I", "-S", "-c", code, *arguments]
