"""The hooks of the callback for Lightning, which comes as two packages with a class each."""

from __future__ import annotations

import functools
from typing import Any

from whyidle.api import warn_on_failure
from whyidle.callbacks.reporter import VERDICT, Entry, Reporter


class LightningHooks:
    """Logs the verdict and main figures to the trainer's loggers, every `log_every_n_steps`."""

    def __init__(self) -> None:
        self._reporter = Reporter()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._reporter.start()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with warn_on_failure("whyidle's callback"):
            # As Lightning's own monitors do: global_step counts each optimizer's updates.
            loop = trainer.fit_loop
            if trainer._logger_connector.should_update_logs and not loop._should_accumulate():
                self._log_if_due(trainer, loop.epoch_loop._batches_that_stepped, is_last=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        with warn_on_failure("whyidle's callback"):
            last_step = trainer.fit_loop.epoch_loop._batches_that_stepped - 1
            self._log_if_due(trainer, last_step, is_last=True)

    def _log_if_due(self, trainer: Any, step: int, is_last: bool) -> None:
        if trainer.is_global_zero and trainer.loggers:
            log = functools.partial(_log, trainer.loggers, step)
            self._reporter.log_if_due(step + 1, log, is_last)


def _log(loggers: list[Any], step: int, entry: Entry) -> None:
    for logger in loggers:
        with warn_on_failure(f"whyidle's logging to {type(logger).__name__}"):
            # By name, since each of Lightning's packages has its own classes.
            kinds = {base.__name__ for base in type(logger).__mro__}
            metrics: dict[str, float | str] = {**entry.numbers}
            if kinds & {"CSVLogger", "WandbLogger"}:
                metrics[VERDICT] = entry.verdict
            logger.log_metrics(metrics, step=step)
            if "TensorBoardLogger" in kinds:
                logger.experiment.add_text(VERDICT, entry.verdict, step)
            if "MLFlowLogger" in kinds:
                logger.experiment.set_tag(logger.run_id, VERDICT, entry.verdict)
