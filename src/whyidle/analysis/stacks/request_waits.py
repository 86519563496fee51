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
from whyidle.model.arrays import Mask
from whyidle.model.process import Process


class RequestWaits(NamedTuple):
    """Which samples wait for a request, and what share of the time they stand for."""

    samples: Mask
    residual_share: float
    between_requests_share: float | None  # Of the time outside generate() and the tokenizer.


def find_request_waits(table: StepTable, samples: StackSamples, process: Process) -> RequestWaits:
    timeline = table.timeline
    residual = samples.phase == phases.RESIDUAL
    trains = timeline.about(marks.BACKWARD, marks.OPTIMIZER).any()
    if trains or process.loaders or not timeline.about(*MODEL).any():
        return RequestWaits(np.zeros_like(residual), 0.0, 0.0)
    if samples.where(classify.is_one_requests_thread).any():
        return RequestWaits(residual, 1.0, 1.0)
    generating = samples.where(classify.generates)
    sleeping = samples.where(classify.sleeps)
    if not generating.any():  # A sleep in the code that makes a batch is slow input.
        classifier = Classifier(process.model_calls)
        groups = samples.map_stacks(classifier.group_of, int)
        sleeping &= ~np.isin(groups, classifier.groups_of(BATCHES))
    idle = residual & (samples.state == marks.BLOCKED)
    idle &= sleeping | samples.where(classify.listens)
    idle_us = samples.own_us[idle].sum()
    between_us = samples.own_us[~generating | idle].sum()
    residual_share = float(idle_us / max(samples.own_us[residual].sum(), 1))
    if not between_us:
        return RequestWaits(idle, residual_share, None)
    return RequestWaits(idle, residual_share, float(idle_us / between_us))
