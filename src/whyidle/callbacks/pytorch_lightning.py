"""The callback for a job that imports `pytorch_lightning`."""

from pytorch_lightning import Callback

from whyidle.callbacks.lightning_hooks import LightningHooks


class WhyidleCallback(LightningHooks, Callback):  # type: ignore[misc]
    """Logs the verdict and main figures to the trainer's loggers, every `log_every_n_steps`."""
