"""The Python API. Every job imports this at start-up, so it imports the rest only on use."""

from __future__ import annotations

import contextlib
import os

from whyidle import probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any, SupportsInt


def start(out: str | os.PathLike[str] | None = None) -> Path | None:
    """Record this process from now on, where `whyidle run` cannot be used, as in a notebook.

    Returns the run folder, or None if it cannot be written. Inside a run, it changes nothing.
    """
    from pathlib import Path

    if probe.run_folder is None:
        from whyidle.in_process import start_recording

        start_recording(None if out is None else Path(out))
    if probe.run_folder is None:
        return None
    from whyidle.probe.manual import skip_pauses_between_cells

    skip_pauses_between_cells()
    return Path(probe.run_folder)


def step(
    samples: SupportsInt | None = None, tokens: SupportsInt | None = None
) -> contextlib.AbstractContextManager[None]:
    """Mark one turn of the loop: call it at the turn's end, or use it in `with` around the turn."""
    if not _recording():
        return contextlib.nullcontext()
    from whyidle.probe.manual import Step

    return Step(samples, tokens)


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Time a `with` block. A phase's name, or "validation", makes the block count as that."""
    if not _recording():
        return contextlib.nullcontext()
    from whyidle.probe.manual import Span

    return Span(name)


def summary() -> dict[str, float]:
    """The current run's figures so far, as flat metrics. Outside a run there are none."""
    if probe.run_folder is None:
        return {}
    from whyidle.in_process import current_metrics

    return current_metrics(probe.run_folder)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The summary of a run folder or a final_summary.json. Printed, it is the text report.

    Raises ValueError if the path holds neither.
    """
    from whyidle.in_process import load_summary

    return load_summary(path)


def _recording() -> bool:
    # torch.compile traces this, and must find nothing to break its graph on.
    return probe.run_folder is not None and not probe.is_compiling()
