"""From what follows `whyidle run` to the command and environment that start the job."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
import sys
from pathlib import Path

from whyidle import probe
from whyidle.masking import may_name_a_job

BOOT = str(Path(probe.__file__).with_name("boot"))
_TORCHRUN = "torch.distributed.run"
_LAUNCHERS = (_TORCHRUN, "torch.distributed.launch", "accelerate.commands.launch")


def torchrun_command(options: dict[str, str], words: list[str]) -> list[str]:
    """`options` are torchrun's own, by name."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    if options.get("nnodes", "1") == "1" and not any("master" in name for name in options):
        flags += ["--standalone", "--local-addr=127.0.0.1"]  # On a free port.
    if words[0] == "--" or _is_a_program(words[0]):
        words = ["--no-python", *words[words[0] == "--" :]]
    return [job_python(), "-m", _TORCHRUN, *flags, *words]


def job_command(words: list[str]) -> list[str]:
    """Python's own arguments, or a whole command if it follows `--` or can only be one."""
    if words[0] == "--":
        return words[1:]
    return words if _is_a_program(words[0]) else [job_python(), *words]


def _is_a_program(word: str) -> bool:
    if word.startswith("-") or word.endswith((".py", ".pyz", ".pyc")) or not shutil.which(word):
        return False
    return os.sep in word or not os.path.exists(word)


def lacks_its_script(words: list[str]) -> bool:
    word = words[0]
    is_in_an_archive = any(map(os.path.isfile, Path(word).parents))
    is_there = os.path.exists(word) or is_in_an_archive or _is_a_program(word)
    return not (word.startswith("-") or is_there)


def job_python() -> str:
    # Installed on its own, as pipx does, whyidle is not where the user's torch is.
    if importlib.util.find_spec("torch") is not None:
        return sys.executable
    return shutil.which("python") or shutil.which("python3") or sys.executable


def job_name(command: list[str]) -> str:
    """The script or module."""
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
