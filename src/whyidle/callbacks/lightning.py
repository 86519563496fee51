"""The callback for a job that imports `lightning`."""

from lightning.pytorch import Callback

from whyidle.callbacks.lightning_hooks import LightningHooks


class WhyidleCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Logs the verdict and main figures to the trainer's loggers, every `log_every_n_steps`."""
