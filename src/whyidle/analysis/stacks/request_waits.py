"""Finds the time in which an inference job only waits for its next request."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.classify import BATCHES, Classifier
from whyidle.analysis.stacks.samples import StackSamples
from whyidle.analysis.steps import phases
from whyidle.analysis.steps.step_ends import MODEL
from whyidle.analysis.steps.step_table import StepTable
from whyidle.journal import marks
from whyidle.model.run import Mask, Process


class RequestWaits(NamedTuple):
    samples: Mask
    residual_share: float
    between_requests_share: float | None  # Of the time outside generate() and the tokenizer.


def find_request_waits(table: StepTable, profile: StackSamples, process: Process) -> RequestWaits:
    timeline, residual = table.timeline, profile.phase == phases.RESIDUAL
    trains = timeline.about(marks.BACKWARD, marks.OPTIMIZER).any()
    if trains or process.loaders or not timeline.about(*MODEL).any():
        return RequestWaits(np.zeros_like(residual), 0.0, 0.0)
    if profile.where(classify.is_one_requests_thread).any():
        return RequestWaits(residual, 1.0, 1.0)
    generating, pauses = profile.where(classify.generates), profile.where(classify.pauses)
    if not generating.any():  # A pause in the code that makes a batch is slow input.
        sorter = Classifier(process.model_calls)
        groups = profile.each(sorter.group_of, int)
        pauses &= ~np.isin(groups, sorter.groups_of(BATCHES))
    idle = residual & (profile.state == marks.BLOCKED)
    idle &= pauses | profile.where(classify.listens)
    idle_us, between_us = profile.own_us[idle].sum(), profile.own_us[~generating | idle].sum()
    return RequestWaits(
        idle,
        float(idle_us / max(profile.own_us[residual].sum(), 1)),
        float(idle_us / between_us) if between_us else None,
    )
