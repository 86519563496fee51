"""Measures what it costs that the experts of some ranks get more tokens than those of others.

An expert layer is two all-to-alls, of which the second returns the rows that the first brought.
Its ranks meet at both, so each layer lasts as long as its busiest rank takes. Backward is the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from whyidle.analysis.ranks.routed_calls import RoutedCalls
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.process import Collective, ProcessGroup

# Policy: a layer's busiest rank must get this much more than the mean, on average.
MIN_IMBALANCE = 1.1
# Policy: one rank is to blame if it is the busiest in the layers that lose this share of the time.
SAME_RANK_SHARE = 0.75
# One layer in one step can be chance.
MIN_LAYER_CALLS = 3


@dataclass(frozen=True)
class ExpertLoad:
    """How uneven the experts' tokens are, and the time that even ones would save in each step."""

    lost_ms: float
    excess_ms: dict[int, float]  # By rank: its work for tokens beyond the mean. It can be negative.
    dispatch: Collective  # The call that loses most.
    # Of one call of a layer, in the group that loses most.
    most_tokens: float
    mean_tokens: float
    fewest_tokens: float
    busiest_rank: int
    busiest_share: float  # Of the lost time.

    @property
    def is_persistent(self) -> bool:
        return self.busiest_share >= SAME_RANK_SHARE


@dataclass(frozen=True)
class _Layers:
    """One group's calls of expert layers. Tables have a row per rank and a column per call."""

    ranks: list[int]
    steps: Ints
    dispatches: list[Collective]
    tokens: Floats
    work_ms: Floats
    excess_ms: Floats  # The part of the work that goes with tokens beyond the mean.

    @property
    def lost_ms(self) -> Floats:
        lost_ms: Floats = self.work_ms.max(axis=0) - (self.work_ms - self.excess_ms).max(axis=0)
        return lost_ms


def measure_expert_load(calls_by_rank: Mapping[int, RoutedCalls]) -> ExpertLoad | None:
    """Return None unless the ranks route rows among them, and some get clearly more."""
    groups = list(filter(None, (_layers_of(*each) for each in _groups(calls_by_rank))))
    if not groups:
        return None
    steps = reduce(np.intersect1d, (layers.steps for layers in groups), np.unique(groups[0].steps))
    worst = max(groups, key=lambda layers: layers.lost_ms.sum())
    weights = worst.lost_ms.clip(min=0)
    if not len(steps) or not weights.any():
        return None
    most, mean, fewest = (
        float(np.average(of_the_ranks(worst.tokens, axis=0), weights=weights))
        for of_the_ranks in (np.max, np.mean, np.min)
    )
    if most < MIN_IMBALANCE * mean:
        return None
    lost_by_row_ms = np.bincount(worst.tokens.argmax(axis=0), weights)
    lost_by_call_ms: dict[Collective, float] = defaultdict(float)
    for dispatch, lost_ms in zip(worst.dispatches, weights.tolist(), strict=True):
        lost_by_call_ms[dispatch] += lost_ms
    excess_ms: dict[int, float] = defaultdict(float)
    for layers in groups:
        for rank, total_ms in zip(layers.ranks, layers.excess_ms.sum(axis=1), strict=True):
            excess_ms[rank] += float(total_ms) / len(np.unique(layers.steps))
    return ExpertLoad(
        lost_ms=_lost_by_the_job_ms(groups, steps),
        excess_ms=dict(excess_ms),
        dispatch=_in_forward(lost_by_call_ms),
        most_tokens=most,
        mean_tokens=mean,
        fewest_tokens=fewest,
        busiest_rank=worst.ranks[int(lost_by_row_ms.argmax())],
        busiest_share=float(lost_by_row_ms.max() / weights.sum()),
    )


def _in_forward(lost_ms: dict[Collective, float]) -> Collective:
    """Return the first call that loses a notable part. Backward's line is not the layer's."""
    most_ms = max(lost_ms.values())
    return next(call for call, call_ms in lost_ms.items() if call_ms >= most_ms / 4)


def _lost_by_the_job_ms(groups: list[_Layers], steps: Ints) -> float:
    """Return the gain in a step. Groups meet to average gradients, so the slowest sets the pace."""

    def by_step_ms(layers: _Layers, work_ms: Floats) -> Floats:
        kept = np.isin(layers.steps, steps)
        step = np.searchsorted(steps, layers.steps[kept])
        return np.bincount(step, work_ms.max(axis=0)[kept], len(steps)).astype(float)

    now_ms = np.max([by_step_ms(each, each.work_ms) for each in groups], axis=0)
    even_ms = np.max([by_step_ms(each, each.work_ms - each.excess_ms) for each in groups], axis=0)
    return float((now_ms - even_ms).mean())


def _groups(
    calls_by_rank: Mapping[int, RoutedCalls],
) -> Iterator[tuple[ProcessGroup | None, dict[int, RoutedCalls]]]:
    members: dict[ProcessGroup | None, dict[int, RoutedCalls]] = defaultdict(dict)
    for rank, calls in calls_by_rank.items():
        for call in calls.kinds:
            members[call.group][rank] = calls
    return ((group, of_group) for group, of_group in members.items() if len(of_group) > 1)


def _layers_of(group: ProcessGroup | None, members: dict[int, RoutedCalls]) -> _Layers | None:
    everyone = list(members.values())
    chosen = _common_calls(group, everyone)
    pairs = list(zip(everyone, chosen, strict=True))
    received = np.stack([calls.received_rows[rows] for calls, rows in pairs])
    sent = np.stack([calls.sent_rows[rows] for calls, rows in pairs])
    first = everyone[0]
    steps = first.step[chosen[0]]
    is_returned = (received[:, :-1] == sent[:, 1:]) & (sent[:, :-1] == received[:, 1:])
    follows_at_once = np.all([np.diff(rows) == 1 for rows in chosen], axis=0)
    columns = _every_other(is_returned.all(axis=0) & follows_at_once & (np.diff(steps) == 0))
    columns = columns[received[:, columns].any(axis=0)]
    if len(columns) < MIN_LAYER_CALLS:
        return None
    tokens = received[:, columns].astype(float)
    work_ms = np.stack([calls.work_us[rows[columns]] for calls, rows in pairs]) / 1000
    return _Layers(
        ranks=list(members),
        steps=steps[columns],
        dispatches=[first.kinds[kind] for kind in first.kind[chosen[0][columns]]],
        tokens=tokens,
        work_ms=work_ms,
        excess_ms=_excess_ms(tokens, work_ms),
    )


def _common_calls(group: ProcessGroup | None, everyone: list[RoutedCalls]) -> list[Ints]:
    """Return each rank's calls in this group, in the steps where all made equally many."""
    in_group = [
        np.flatnonzero(np.array([call.group == group for call in calls.kinds])[calls.kind])
        for calls in everyone
    ]
    steps = [calls.step[rows] for calls, rows in zip(everyone, in_group, strict=True)]
    tallies = (set(zip(*np.unique(each, return_counts=True), strict=True)) for each in steps)
    common = [step for step, _ in set.intersection(*tallies)]
    return [rows[np.isin(each, common)] for rows, each in zip(in_group, steps, strict=True)]


def _every_other(opens_a_pair: Mask) -> Ints:
    """Return the first calls of pairs. A second call opens none, even if the next matches."""
    firsts: list[int] = []
    for column in np.flatnonzero(opens_a_pair).tolist():
        if not firsts or column > firsts[-1] + 1:
            firsts.append(column)
    return np.array(firsts, dtype=int)


def _excess_ms(tokens: Floats, work_ms: Floats) -> Floats:
    """Return the time that the tokens beyond a call's mean took, by least squares.

    It is at most in proportion to them: the rest is a slow card. It is zero for padded experts.
    """
    in_proportion_ms = (tokens / tokens.mean(axis=0) - 1) * work_ms.mean(axis=0)
    over_the_mean_ms = work_ms - work_ms.mean(axis=0)
    slope = (in_proportion_ms * over_the_mean_ms).sum() / max((in_proportion_ms**2).sum(), 1e-12)
    excess_ms: Floats = in_proportion_ms * np.clip(slope, 0, 1)
    return excess_ms
