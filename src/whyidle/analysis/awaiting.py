"""Finds the time in which an inference job only waits for its next request."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from whyidle import marks
from whyidle.analysis import phases, recognise
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.profile import Profile
from whyidle.analysis.sorter import BATCHES, Sorter
from whyidle.analysis.turns import MODEL
from whyidle.model.run import Mask, Process


class Awaiting(NamedTuple):
    samples: Mask
    residual_share: float
    between_requests_share: float | None  # Of the time outside generate() and the tokenizer.


def find_awaiting(ledger: Ledger, profile: Profile, process: Process) -> Awaiting:
    timeline, residual = ledger.timeline, profile.phase == phases.RESIDUAL
    trains = timeline.about(marks.BACKWARD, marks.OPTIMIZER).any()
    if trains or process.loaders or not timeline.about(*MODEL).any():
        return Awaiting(np.zeros_like(residual), 0.0, 0.0)
    if profile.where(recognise.is_one_requests_thread).any():
        return Awaiting(residual, 1.0, 1.0)
    generating, pauses = profile.where(recognise.generates), profile.where(recognise.pauses)
    if not generating.any():  # A pause in the code that makes a batch is slow input.
        sorter = Sorter(process.model_calls)
        groups = profile.each(sorter.group_of, int)
        pauses &= ~np.isin(groups, sorter.groups_of(BATCHES))
    idle = residual & (profile.state == marks.BLOCKED)
    idle &= pauses | profile.where(recognise.listens)
    idle_us, between_us = profile.own_us[idle].sum(), profile.own_us[~generating | idle].sum()
    return Awaiting(
        idle,
        float(idle_us / max(profile.own_us[residual].sum(), 1)),
        float(idle_us / between_us) if between_us else None,
    )
