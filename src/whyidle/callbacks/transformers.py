"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import functools
from typing import Any

from transformers import TrainerCallback, integrations

from whyidle.api import warn_on_failure
from whyidle.callbacks.reporter import VERDICT, Entry, Reporter


class WhyidleCallback(TrainerCallback):  # type: ignore[misc]
    """Logs the verdict and main figures to the trackers in `report_to`, whenever Trainer logs.

    Use it as `trainer.add_callback(WhyidleCallback(trainer))`.
    """

    def __init__(self, trainer: Any) -> None:
        self._callbacks = trainer.callback_handler
        self._reporter = Reporter()
        self._reporter.start()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reporter.start()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trackers are closed before this callback is told that training has ended.
        is_last = state.global_step >= state.max_steps or control.should_training_stop
        if state.is_world_process_zero and self._trackers():
            log = functools.partial(self._log, (args, state, control), kwargs)
            self._reporter.log_if_due(state.global_step, log, is_last)

    def _trackers(self) -> list[Any]:
        return [each for each in self._callbacks.callbacks if _is_a_tracker(each)]

    def _log(self, event: tuple[Any, ...], kwargs: dict[str, Any], entry: Entry) -> None:
        # Not trainer.log(): subclasses gather from all ranks in it, and this is one rank.
        for tracker in self._trackers():
            with warn_on_failure(f"whyidle's logging to {type(tracker).__name__}"):
                logs: dict[str, float | str] = {**entry.numbers}
                if isinstance(
                    tracker, (integrations.TensorBoardCallback, integrations.WandbCallback)
                ):
                    logs[VERDICT] = entry.verdict
                tracker.on_log(*event, **{**kwargs, "logs": logs})
                if isinstance(tracker, integrations.MLflowCallback):
                    tracker._ml_flow.set_tag(VERDICT, entry.verdict)


def _is_a_tracker(callback: object) -> bool:
    """Return whether it is one of those that `report_to` names, or is derived from one."""
    return any(base.__module__.startswith(integrations.__name__) for base in type(callback).__mro__)
