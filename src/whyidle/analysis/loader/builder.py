"""Says who built a DataLoader: the user, or a library on their behalf."""

from __future__ import annotations

from whyidle.model.process import Loader, Process

HF_TRAINER = "transformers.trainer"


def library_that_built(process: Process, loader: Loader) -> str | None:
    """Return HF_TRAINER or the name of a package, or None if the loader is the user's own."""
    for note in process.notes("loader"):
        if process.loaders.get(note["key"]) == loader:
            library: str | None = note.get("built_by")
            return library
    return None
