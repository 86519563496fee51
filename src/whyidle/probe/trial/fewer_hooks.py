"""Keeps the probe from installing the hooks that a trial which only times steps does without."""

from __future__ import annotations

from whyidle.probe.hooks import MEASURES
from whyidle.probe.trial.plan import plan


def install() -> None:
    if plan["only_hooks"]:
        for hook in MEASURES.keys() - plan["only_hooks"]:
            del MEASURES[hook]
