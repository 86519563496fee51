"""Assigns each sampled row of a training thread to a phase, and to a piece of host work."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.attached import activities
from whyidle.analysis.attached.activities import Activity
from whyidle.analysis.attached.passes import Passes, at_usual_sites, find_passes
from whyidle.analysis.attached.thread_time import ThreadTime
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.classify import BATCHES, Classifier
from whyidle.analysis.stacks.hotspots import beneath_the_user, users_frames
from whyidle.analysis.steps import phases
from whyidle.model.arrays import Ints, Mask
from whyidle.model.process import Process
from whyidle.model.stack import Frame, Stack

_PHASES = {
    Activity.INPUT: phases.INPUT,
    Activity.COPY: phases.H2D,
    Activity.BACKWARD: phases.BACKWARD,
    Activity.UPDATE: phases.OPTIMIZER,
    Activity.CLIP: phases.OPTIMIZER,
    Activity.COLLECTIVE: phases.COLLECTIVE,
}


@dataclass(frozen=True)
class PhasedThread:
    """A training thread. The arrays have a row for each of its rows."""

    time: ThreadTime
    passes: Passes
    phase: Ints
    forward: Mask  # Validation's too.
    classifier: Classifier
    group: Ints  # The classifier's.
    may_sync: Mask  # On a GPU, the time here may be the GPU's own.
    awaits_requests: Mask


def assign_phases(thread: ThreadTime, process: Process, is_a_rank: bool) -> PhasedThread:
    attachment = process.attachment
    assert attachment
    on_a_gpu = process.device is not None
    in_the_model = thread.is_in(Activity.FORWARD)
    classifier = Classifier(_callers(thread, in_the_model))
    group = thread.map_stacks(classifier.group_of, int)
    other = thread.is_in(Activity.OTHER)
    makes_a_batch = other & np.isin(group, classifier.groups_of(BATCHES))
    is_known_work = thread.where(classify.direct_cause)

    is_loss = _feeds_backward(thread) | thread.where(activities.computes_a_loss)
    forward = in_the_model | (other & is_loss & ~makes_a_batch & ~thread.blocked & ~is_known_work)
    passes = find_passes(thread, forward, attachment.period_us, attachment.has_ended)

    phase = np.full(len(forward), phases.RESIDUAL)
    phase[forward & ~is_known_work] = phases.FORWARD
    for activity, its_phase in _PHASES.items():
        phase[thread.is_in(activity)] = its_phase
    if on_a_gpu:
        phase[makes_a_batch & thread.where(activities.copies)] = phases.H2D
    else:
        phase[phase == phases.H2D] = phases.RESIDUAL
    has_a_loader = (thread.is_in(Activity.INPUT) & ~passes.validation).any()
    if not has_a_loader:
        phase[makes_a_batch & (phase == phases.RESIDUAL)] = phases.INPUT
    if is_a_rank:
        phase[_waits_for_ranks(thread, phase, on_a_gpu)] = phases.COLLECTIVE
    phase[passes.validation] = phases.RESIDUAL

    awaits_requests = np.zeros_like(forward)
    if not (passes.trains or has_a_loader):
        awaits_requests = other & thread.blocked & thread.where(classify.listens)
        awaits_requests |= other & thread.blocked & thread.where(classify.sleeps) & ~makes_a_batch
        phase[awaits_requests] = phases.RESIDUAL
    may_sync = other & thread.where(activities.may_sync) & on_a_gpu
    return PhasedThread(
        thread, passes, phase, forward, classifier, group, may_sync, awaits_requests
    )


def _callers(thread: ThreadTime, rows: Mask) -> list[Frame]:
    """Return the user's frames that lead to the calls of these rows."""
    usual = at_usual_sites(thread, rows)
    stacks = (activities.above_the_call(stack) for stack, _ in thread.weights(usual))
    return list(dict.fromkeys(frame for stack in stacks for frame in users_frames(stack)))


def _feeds_backward(thread: ThreadTime) -> Mask:
    """Return the rows whose result goes into a backward pass, such as a loss outside any module."""
    lines: dict[tuple[str | None, str], set[int]] = {}
    for frame in _callers(thread, thread.is_in(Activity.BACKWARD)):
        lines.setdefault((frame.file, frame.function), set()).add(frame.line)

    def feeds_backward(stack: Stack) -> bool:
        if any(not (frame.module or "").startswith("torch.") for frame in beneath_the_user(stack)):
            return False
        for frame in reversed(users_frames(stack)):
            its_lines = lines.get((frame.file, frame.function))
            if its_lines:
                return frame.line not in its_lines and not its_lines.isdisjoint(frame.feeds)
        return False

    return thread.where(feeds_backward)


def _waits_for_ranks(thread: ThreadTime, phase: Ints, on_a_gpu: bool) -> Mask:
    """Return the waits that have no frame of their own, such as DDP's at the end of backward."""
    waits = thread.is_in(Activity.OTHER) & thread.where(activities.waits_for_work)
    if not on_a_gpu:  # There, the thread sleeps through every backward pass.
        waits |= np.isin(phase, phases.IN_THE_MODEL) & thread.where(beneath_the_user)
    return waits & thread.blocked
