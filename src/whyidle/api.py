"""The Python API. Every job imports this at start-up, so it imports the rest only on use.

A fault of whyidle's own, or a package that the job's environment lacks, never raises into the job.
"""

from __future__ import annotations

import contextlib
import os

from whyidle import probe

TYPE_CHECKING = False  # Importing typing would slow every job's start.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path
    from typing import Any, SupportsInt

_failed_calls: set[str] = set()


def start(out: str | os.PathLike[str] | None = None) -> Path | None:
    """Record this process from now on, where `whyidle run` cannot be used, as in a notebook.

    Returns the run folder, or None if it cannot be written. Inside a run, it changes nothing.
    """
    from pathlib import Path

    with warn_on_failure("whyidle.start()"):
        if not _is_in_a_run():
            from whyidle.in_process import start_recording

            folder = None
            if out is not None:
                folder = Path(out)
            start_recording(folder)
        if _is_in_a_run():
            from whyidle.probe.user_marks import skip_pauses_between_cells

            skip_pauses_between_cells()
    if probe.run_folder and _is_in_a_run():
        return Path(probe.run_folder)
    return None


def step(
    samples: SupportsInt | None = None, tokens: SupportsInt | None = None
) -> contextlib.AbstractContextManager[None]:
    """Mark one training step: call it at the step's end, or use it in `with` around the step."""
    if not _is_recording():
        return contextlib.nullcontext()
    from whyidle.probe.user_marks import Step

    return Step(samples, tokens)


def span(name: str) -> contextlib.AbstractContextManager[None]:
    """Time a `with` block. A phase's name, or "validation", makes the block count as that."""
    if not _is_recording():
        return contextlib.nullcontext()
    from whyidle.probe.user_marks import Span

    return Span(name)


def summary(last_steps: int | None = None) -> dict[str, float]:
    """Return the current run's figures as flat metrics: so far, or of only its last steps.

    Outside a run there are none.
    """
    if probe.run_folder and _is_in_a_run():
        with warn_on_failure("whyidle.summary()"):
            from whyidle.in_process import current_metrics

            return current_metrics(probe.run_folder, last_steps)
    return {}


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the summary of a run folder or a final_summary.json. It prints as the text report.

    Raises ValueError if the path holds neither. The summary is empty if whyidle itself fails.
    """
    loaded: dict[str, Any] | ValueError = {}
    with warn_on_failure("whyidle.load()"):
        from whyidle.in_process import load_summary

        loaded = load_summary(path)
    if isinstance(loaded, ValueError):
        raise loaded
    return loaded


def _is_in_a_run() -> bool:
    from whyidle.probe import membership

    return probe.run_folder is not None and not membership.run_has_ended()


def _is_recording() -> bool:
    # torch.compile traces this, and must find nothing to break its graph on.
    return probe.run_folder is not None and not probe.is_compiling()


@contextlib.contextmanager
def warn_on_failure(call: str) -> Iterator[None]:
    """Turn a failure into one warning. The next call tries again."""
    try:
        yield
    except Exception as error:
        from whyidle.probe.guard import raised_by_signal_handler
        from whyidle.probe.writer import warn

        if raised_by_signal_handler(error.__traceback__):
            raise
        if call not in _failed_calls:
            _failed_calls.add(call)
            warn(f"{call} failed ({type(error).__name__}: {error}); the job goes on")
