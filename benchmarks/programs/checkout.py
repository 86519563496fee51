"""Puts a program's files, at their pinned commit, into a folder of its own."""

import os
import subprocess
from pathlib import Path

from catalogue import Program, Repository


def check_out(program: Program, repositories: Path, tree: Path) -> None:
    repository = program.repository
    clone = repositories / repository.name
    if not clone.exists():
        _fetch(repository, clone)
    tree.mkdir(parents=True)
    # An index of its own leaves the clone as it is.
    environment = os.environ | {"GIT_INDEX_FILE": str(tree / ".index")}
    files = ("*.py", *repository.data_files)
    command = ["git", "-C", clone, "--work-tree", tree, "checkout", repository.commit, "--", *files]
    subprocess.run(command, env=environment, check=True)
    if program.prepare:
        program.prepare(tree / program.folder)


def _fetch(repository: Repository, clone: Path) -> None:
    unfinished = clone.with_name(f"{clone.name}.part")
    url = f"https://github.com/{repository.name}"
    subprocess.run(["git", "init", "--quiet", "--bare", unfinished], check=True)
    fetch = ["git", "-C", unfinished, "fetch", "--quiet", "--depth=1", url, repository.commit]
    subprocess.run(fetch, check=True)
    unfinished.rename(clone)
