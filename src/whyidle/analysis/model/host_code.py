"""Finds the time that a model or its loss spends in NumPy, other host libraries or plain Python."""

from __future__ import annotations

import builtins
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.model.profile import ModelProfile
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.host_work import SampledTime
from whyidle.analysis.stacks.hotspots import (
    Hotspot,
    beneath_the_user,
    hottest,
    owner_of,
    totals,
    users_frames,
    where_of,
)
from whyidle.analysis.steps import phases
from whyidle.journal import marks
from whyidle.model.arrays import Mask
from whyidle.model.stack import Frame, Stack

PLAIN_PYTHON = "plain Python"
# By the name of the package, and by the names that a call into its native code begins with.
_LIBRARIES = {
    **dict.fromkeys(("numpy", "np"), "NumPy"),
    **dict.fromkeys(("scipy", "linear_sum_assignment"), "SciPy"),
    **dict.fromkeys(("pandas", "pd"), "pandas"),
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "PIL": "PIL",
    "cv2": "OpenCV",
    "networkx": "NetworkX",
    "librosa": "librosa",
}
_PYTHONS_OWN = {"math", "random", *dir(math), *dir(builtins)}
_TAKING_A_LIST = ("tolist", "sorted", "itertools", "statistics")
_MAKING_A_TENSOR = ("tensor", "as_tensor", "FloatTensor", "LongTensor")
_CHANGING_INPUTS = frozenset({"numpy", "tolist", "cpu", "item", "detach", "random"})
# Operators release the GIL, so a line that keeps it in this share of its samples calls few.
MIN_GIL_SHARE = 0.7
# A line is torch's if it calls this many operators in a step, and each time that it runs.
MIN_CALLS = 16
MIN_CALLS_A_RUN = 0.1
# With fewer samples, a share of the step is chance.
MIN_SAMPLES = 5


@dataclass(frozen=True)
class HostCode:
    """One function's host code. With a device, its times are the device's idle time, per step."""

    library: str
    spot: Hotspot
    lines: frozenset[str | None]
    forward_ms: float
    backward_ms: float
    most_ms: float  # The device may have been busy with earlier kernels for a part of this.
    varies: bool  # It works on the model's values or on random ones, so its result cannot be kept.

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms


def find_host_code(rank: RankFacts, profile: ModelProfile | None) -> list[HostCode]:
    """Return the host code of each of the user's functions, costliest first."""
    sampled = rank.sampled
    samples = sampled.samples
    in_backward = samples.phase == phases.BACKWARD
    is_host_code = in_host_code(rank, profile)
    time = SampledTime(sampled.table, sampled.idle, samples)
    # A sync leaves the device no kernels to run.
    follows_a_sync = sampled.idle.drains[samples.segment] | sampled.idle.drains[samples.segment - 1]
    exposed_us = np.where(follows_a_sync, time.most_exposed_us, time.exposed_us)
    found = []
    functions = samples.map_stacks(lambda stack: str(owner_of(stack)))
    for function in sorted(set(functions[is_host_code])):
        chosen = is_host_code & (functions == function)
        weights = samples.weights(chosen)
        spot = hottest(weights)
        if spot is None or np.count_nonzero(chosen) < MIN_SAMPLES:
            continue
        frames = [frame for stack, _ in weights for frame in _inside_the_model(stack)]
        found.append(
            HostCode(
                library=totals(weights, _library_of).most_common(1)[0][0] or PLAIN_PYTHON,
                spot=spot,
                lines=frozenset(where_of(stack) for stack, _ in weights),
                forward_ms=sampled.table.per_step_ms(exposed_us[chosen & ~in_backward].sum()),
                backward_ms=sampled.table.per_step_ms(exposed_us[chosen & in_backward].sum()),
                most_ms=sampled.table.per_step_ms(time.most_exposed_us[chosen].sum()),
                varies=any(_CHANGING_INPUTS & (f.function_uses | f.uses) for f in frames),
            )
        )
    return sorted(found, key=lambda code: -code.ms)


def in_host_code(rank: RankFacts, profile: ModelProfile | None) -> Mask:
    """Return the samples in host code, whether in forward, the loss or a custom backward."""
    samples = rank.sampled.samples
    usable = (samples.phase == phases.FORWARD) & _leads_to_the_loss(rank)
    usable |= samples.phase == phases.BACKWARD
    usable &= in_the_steps_own_code(rank) & samples.where(classify.is_own_python)
    in_a_library = usable & samples.where(lambda stack: _library_of(stack) is not None)
    in_torch = _lines_that_repeat_operators(profile)
    usable &= ~in_a_library & samples.where(lambda stack: where_of(stack) not in in_torch)
    found: Mask = in_a_library | _in_plain_python(rank, usable)
    return found


def in_the_steps_own_code(rank: RankFacts) -> Mask:
    """Return the samples that do not validate, roll out, make a batch, log, save or sleep."""
    sampled = rank.sampled
    samples = sampled.samples
    chores = [work.lines for work in sampled.host_work if work.cause == classify.BATCHES]
    lines = set().union(*chores)
    left_out = samples.where(lambda stack: where_of(stack) in lines)
    left_out &= sampled.table.timeline.activity[samples.segment] == marks.OTHER
    left_out |= samples.where(lambda stack: classify.direct_cause(stack) is not None)
    left_out |= samples.where(classify.captures_a_traceback) | sampled.request_waits.samples
    left_out |= samples.where(classify.sleeps)
    if sampled.rollouts:
        left_out |= sampled.rollouts.samples
    kept: Mask = samples.working & ~samples.validating & ~left_out
    return kept


def _library_of(stack: Stack) -> str | None:
    """Return the library that the user's innermost line is calling, or whose array it works on."""
    packages = [(frame.module or "").partition(".")[0] for frame in beneath_the_user(stack)]
    names = [*packages, *(frame.origin or "" for frame in users_frames(stack)[-1:])]
    return next((_LIBRARIES[name] for name in names if name in _LIBRARIES), None)


def _inside_the_model(stack: Stack) -> list[Frame]:
    """Return the user's frames within the model's call or, in a loss, the innermost function's."""
    calls = [at for at, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    if calls:
        return users_frames(stack[calls[0] :])
    users = users_frames(stack)
    return [each for each in users[1:] if "backward" not in each.function_uses][-2:]


def _leads_to_the_loss(rank: RankFacts) -> Mask:
    """Leave out what only stands between the model and backward, such as a metric."""
    samples = rank.sampled.samples
    backward_lines: dict[tuple[str | None, str], set[int]] = {}
    for stack, _ in samples.weights(samples.phase == phases.BACKWARD):
        for frame in users_frames(stack):
            backward_lines.setdefault((frame.file, frame.function), set()).add(frame.line)

    def leads_to_it(stack: Stack) -> bool:
        for frame in reversed(users_frames(stack)):
            lines = backward_lines.get((frame.file, frame.function))
            if lines:
                return not lines.isdisjoint({frame.line, *frame.feeds})
        return False

    in_a_module: Mask = rank.sampled.table.timeline.activity[samples.segment] != marks.OTHER
    return in_a_module | samples.where(leads_to_it)


def _lines_that_repeat_operators(profile: ModelProfile | None) -> set[str | None]:
    """Return the lines whose time is torch's, although tiny operators hold the GIL too."""
    if profile is None:
        return set()
    runs: dict[str | None, float] = defaultdict(float)
    calls: dict[str | None, float] = defaultdict(float)
    for scope in profile.scopes:
        runs[scope.scope.where] += scope.runs or 0
        calls[scope.scope.where] += scope.graph_nodes or 0
    for operator in profile.operators:
        calls[operator.scope.where] += operator.calls
    return {line for line in calls if calls[line] >= max(MIN_CALLS_A_RUN * runs[line], MIN_CALLS)}


def _in_plain_python(rank: RankFacts, usable: Mask) -> Mask:
    """Return the samples at lines that loop or compute in Python, with no operator to speak of."""
    samples = rank.sampled.samples
    computes = usable & samples.where(_may_compute)
    all_us = totals(samples.weights(samples.working), where_of)
    holding_us = totals(samples.weights(samples.state == marks.IN_PYTHON), where_of)
    lines = {line for line in all_us if holding_us[line] >= MIN_GIL_SHARE * all_us[line]}
    return computes & samples.where(lambda stack: where_of(stack) in lines)


def _may_compute(stack: Stack) -> bool:
    """Python takes long only in a loop, or in a call that goes through a list."""
    frames = _inside_the_model(stack)
    if not frames:
        return False
    innermost = frames[-1]
    if innermost.origin in _TAKING_A_LIST or not innermost.uses.isdisjoint(_MAKING_A_TENSOR):
        return True
    # A call that leaves no frame, and is none of Python's own, may do anything.
    is_unknown = innermost.is_a_call and stack[-1] is innermost
    if is_unknown and innermost.origin not in _PYTHONS_OWN and "append" not in innermost.uses:
        return False
    return any(frame.loops for frame in frames)
