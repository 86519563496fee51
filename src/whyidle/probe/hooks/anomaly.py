"""Notes the line that turns autograd's anomaly detection on."""

from __future__ import annotations

from typing import Any

import torch

from whyidle.probe.guard import Guard
from whyidle.probe.hooks.wrap import run_after
from whyidle.probe.recorder import recorder
from whyidle.probe.stacks import frames

_guard = Guard("anomaly detection")


def _note_the_line(_switch: Any) -> None:
    # torch.compile turns it on for its own tracing.
    if torch.is_anomaly_enabled() and not torch.compiler.is_compiling():
        recorder.key_of("anomaly_switch", frames.user_line(frames.callers()) or "")


def install() -> None:
    run_after(torch.autograd.set_detect_anomaly, "__init__", _guard, _note_the_line)
    # Not its __init__, whose warning must point at the user's line.
    run_after(torch.autograd.detect_anomaly, "__enter__", _guard, _note_the_line)
