"""Notices when one of a running job's processes exits, from only the end of its journal."""

from __future__ import annotations

from pathlib import Path

from whyidle import journal
from whyidle.model.process import Process
from whyidle.readers.run.blocks import read_journal
from whyidle.readers.run.folder import journals_in
from whyidle.readers.run.many_ranks import WORKER_NOTE_WITHIN_BYTES
from whyidle.readers.run.stored import has_ended_since


def journals_of(folder: Path, ids: set[tuple[str, int]]) -> list[Path]:
    """Return the journals of the processes with these hosts and process ids."""
    paths = []
    for path in journals_in(folder):
        header = read_journal(path, WORKER_NOTE_WITHIN_BYTES).last("header")
        is_a_launcher = path.match(journal.LAUNCHERS)  # After whyidle.start(), it has the same id.
        if (header.get("host"), header.get("pid")) in ids and not is_a_launcher:
            paths.append(path)
    return paths


class Exits:
    """Watches those of some processes that have not ended."""

    def __init__(self, folder: Path, processes: list[Process]) -> None:
        ids = {(each.host, each.pid) for each in processes if each.ended_unix_s is None}
        self._searched_bytes = dict.fromkeys(journals_of(folder, ids), 0)

    def has_any(self) -> bool:
        for path, searched_bytes in self._searched_bytes.items():
            size_bytes = path.stat().st_size
            if size_bytes != searched_bytes:
                with path.open("rb") as file:
                    if has_ended_since(file, 0):
                        return True
                self._searched_bytes[path] = size_bytes
        return False
