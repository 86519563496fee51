"""Estimates what a decoding call would take with a cache: about what it takes for one token."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from whyidle.analysis.model.decoding import RepeatedCalls
from whyidle.model.arrays import Floats
from whyidle.model.claims import Basis

# Calls this short show the cost of one token directly,
SHORT_TOKENS = 8
# and lengths that span this ratio show it roughly.
WIDE_LENGTH_RATIO = 2
# The line through the calls' times is fitted to this share of them, or to those up to this length.
FITTED_SHARE = 0.3
FITTED_TOKENS = 24
# Measured on a CPU: a product with several rows first packs its weights, and one with one does not.
PACKING_PASSES = 1.5
# How many times more or less than the estimate it may be, in the first case and in any other.
MEASURED_RATIO = 1.4
ESTIMATED_RATIO = 2.0
# Measured on GPTs with 64 to 512 features: reading and extending the cache costs this share of
# what the prefix did, and at most three times as much.
CACHE_SHARE = 0.015
MOST_CACHE_SHARE = 0.045
QUICK_CALL_QUANTILE = 0.1


class Saving(NamedTuple):
    """What a cache would take off each call, in milliseconds."""

    likely_ms: Floats
    least_ms: Floats
    most_ms: Floats
    basis: Basis


class FixedCosts(NamedTuple):
    """Estimates of what a call costs however few its tokens."""

    weights_ms: float  # One pass over them.
    operators_ms: float  # 0 if they were not counted.

    def scaled(self, factor: float) -> FixedCosts:
        return FixedCosts(factor * self.weights_ms, factor * self.operators_ms)


def saving_of(calls: RepeatedCalls, fixed: FixedCosts, is_on_a_device: bool) -> Saving:
    is_known = np.isfinite(calls.length)
    if (is_known & ~calls.is_sampled).any():
        is_known &= ~calls.is_sampled
    tokens = calls.length[is_known] + calls.source_length
    times_ms = calls.ms[is_known]
    short = tokens <= max(
        FITTED_TOKENS, WIDE_LENGTH_RATIO * tokens.min(), np.quantile(tokens, FITTED_SHARE)
    )
    one_ms = _at_one_token(tokens[short], times_ms[short])
    one_ms = min(one_ms, float(times_ms[short].min()))
    if calls.rows == 1 and not is_on_a_device:
        one_ms = max(one_ms - PACKING_PASSES * fixed.weights_ms, min(fixed.weights_ms, one_ms))
    # No token can cost less than its part of a call.
    one_ms = max(one_ms, float(np.median(times_ms / tokens)))
    estimate_ms = sum(fixed) + float(np.median(np.maximum(times_ms - sum(fixed), 0) / tokens))
    ratio = ESTIMATED_RATIO
    basis = Basis.ESTIMATED
    if tokens.min() <= SHORT_TOKENS:
        ratio = MEASURED_RATIO
        basis = Basis.MEASURED
    elif tokens.max() < WIDE_LENGTH_RATIO * tokens.min():
        one_ms = estimate_ms
        if not fixed.operators_ms:
            basis = Basis.BOUNDED
    else:
        one_ms = max(one_ms, estimate_ms / ESTIMATED_RATIO)
    launches_ms = 0.0
    if is_on_a_device:
        launches_ms = float(np.quantile(calls.host_ms, QUICK_CALL_QUANTILE))

    usual_ms = np.where(calls.is_sampled, calls.ms.clip(max=np.median(times_ms)), calls.ms)

    def saved_ms(cached_ms: float, cache_share: float) -> Floats:
        # Calls that are quicker by chance must offset those that are slower.
        return (usual_ms - max(cached_ms, launches_ms)) * (1 - cache_share)

    return Saving(
        likely_ms=saved_ms(one_ms, CACHE_SHARE),
        least_ms=saved_ms(one_ms * ratio, MOST_CACHE_SHARE),
        most_ms=saved_ms(one_ms / ratio, 0),
        basis=basis,
    )


def _at_one_token(tokens: Floats, times_ms: Floats) -> float:
    """Follow the line through the medians of the shorter and of the longer calls."""
    is_shorter = tokens < np.median(tokens)
    if not is_shorter.any():
        return float(np.median(times_ms))
    short, long = (np.median(tokens[half]) for half in (is_shorter, ~is_shorter))
    short_ms, long_ms = (np.median(times_ms[half]) for half in (is_shorter, ~is_shorter))
    return float(short_ms - max(long_ms - short_ms, 0) * (short - 1) / (long - short))
