"""Autograd's anomaly detection: whether it is on during backward, and which line turned it on."""

from __future__ import annotations

from typing import Any

import torch

from whyidle.probe import frames
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.timing import follow
from whyidle.probe.recorder import recorder

_guard = Guard("anomaly detection")


def _note_the_line(switch: Any) -> None:
    if torch.is_anomaly_enabled() or isinstance(switch, torch.autograd.detect_anomaly):
        recorder.key_of("anomaly_switch", frames.user_line(frames.callers()) or "")


def install() -> None:
    for switch in (torch.autograd.detect_anomaly, torch.autograd.set_detect_anomaly):
        follow(switch, "__init__", _guard, _note_the_line)
