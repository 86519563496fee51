"""Keeps experiment trackers off, even where the job's own code turns them on."""

from __future__ import annotations

import functools
import sys
from typing import Any

from whyidle.probe.import_hook import when_imported
from whyidle.probe.trial.plan import plan


def _disable_wandb(_import_s: object) -> None:
    wandb: Any = sys.modules["wandb"]
    init = wandb.init

    @functools.wraps(init)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    wandb.init = disabled
    wandb.login = lambda *args, **kwargs: True


def _keep_mlflow_local(_import_s: object) -> None:
    """Replace the function by which every client finds its store, whatever address it is given."""

    def local_store(*args: Any, **kwargs: Any) -> str:
        return f"file://{plan['tracker_store']}"

    module: Any = sys.modules["mlflow.tracking._tracking_service.utils"]
    module._resolve_tracking_uri = local_store
    module.get_tracking_uri = local_store


def install() -> None:
    when_imported("wandb", _disable_wandb)
    when_imported("mlflow.tracking._tracking_service.utils", _keep_mlflow_local)
