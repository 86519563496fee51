"""Counts the FLOPs of a whole trace. Each distinct product is worked out once."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from whyidle.analysis.model.operator_kinds import KINDS_WITH_FLOPS, kind_of
from whyidle.analysis.model.operators import fold_operators
from whyidle.analysis.traces import names
from whyidle.analysis.traces.grouping import NO_ROWS, rows_by
from whyidle.analysis.traces.inputs import decode_inputs
from whyidle.analysis.traces.launches import Launches
from whyidle.model.arrays import Floats, Ints, Mask
from whyidle.model.operators import OperatorEvent, OperatorKind, Stage
from whyidle.model.trace import GRAPH, Ranges, Trace

# A policy: with this share of the products' time uncounted, a total would mislead.
UNCOUNTED_SHARE = 0.1
# Only a damaged trace nests its operators deeper, and they are folded by recursion.
MAX_DEPTH = 50
# Odd and large, so that the hashes of different nests of operators differ.
_MIX = np.uint64(0x9E37_79B9_7F4A_7C15)


@dataclass(frozen=True)
class Products:
    """Matrix products, convolutions and attention: the outermost operator of each."""

    ranges: Ranges  # By thread, and then in order.
    flops: Floats  # NaN if its shapes do not tell.
    is_a_float32_matmul: Mask


@dataclass(frozen=True)
class TracedFlops:
    """The products that ran on one device, or on the host alone."""

    start_us: Floats  # On the host.
    flops: Floats  # 0 if unknown.
    counted_us: float
    uncounted_us: float  # With that of kernels which are products, and were launched by none.
    uses_tf32: bool | None

    def between(self, first_us: float, last_us: float) -> float:
        return float(self.flops[(self.start_us >= first_us) & (self.start_us < last_us)].sum())


def total_flops(trace: Trace, parts: list[TracedFlops]) -> float | None:
    """Return None if the trace has no shapes, or too many products whose FLOPs are unknown."""
    uncounted_us = sum(part.uncounted_us for part in parts)
    all_us = uncounted_us + sum(part.counted_us for part in parts)
    if not trace.ranges.inputs.any() or uncounted_us > UNCOUNTED_SHARE * all_us:
        return None
    return sum(float(part.flops.sum()) for part in parts)


def find_products(trace: Trace) -> Products:
    is_a_product = np.zeros(len(trace.names), dtype=bool)
    used = np.flatnonzero(np.bincount(trace.ranges.name))
    is_a_product[used] = [_may_have_flops(trace.names[number]) for number in used.tolist()]
    ranges = trace.ranges[np.flatnonzero(is_a_product[trace.ranges.name])]
    ranges = ranges[np.lexsort((-ranges.end_us, ranges.start_us, ranges.track))]
    firsts = np.flatnonzero(_is_outermost(ranges))
    ends = np.append(firsts[1:], len(ranges))
    _, examples, sorts = np.unique(_hashes(ranges, firsts), return_index=True, return_inverse=True)
    events = [
        event
        for sort in np.argsort(ranges.start_us[firsts[examples]]).tolist()
        for event in _events(trace, ranges, firsts[examples[sort]], ends[examples[sort]], sort)
    ]
    flops = np.zeros(len(examples))
    is_float32 = np.zeros(len(examples), dtype=bool)
    # Together, since a convolution with no arguments is counted from its backward's shapes.
    for operator in fold_operators(events):
        if operator.flops is None:
            flops[operator.call] = np.nan
        else:
            flops[operator.call] += operator.flops
        if operator.kind is OperatorKind.MATMUL:
            is_float32[operator.call] = operator.dtype == "float32"
    return Products(ranges[firsts], flops[sorts], is_float32[sorts])


@functools.lru_cache(maxsize=4096)
def _may_have_flops(name: str) -> bool:
    if "::" not in name or name.startswith("autograd::"):
        return False
    kind = kind_of(name)
    return kind in KINDS_WITH_FLOPS or (kind is OperatorKind.UNKNOWN and name.startswith("aten::"))


def _is_outermost(ranges: Ranges) -> Mask:
    is_outermost = np.ones(len(ranges), dtype=bool)
    for rows in rows_by(ranges.track).values():
        middles_us = (ranges.start_us[rows] + ranges.end_us[rows]) / 2
        is_outermost[rows[1:]] = middles_us[1:] >= np.maximum.accumulate(ranges.end_us[rows])[:-1]
    return is_outermost


def _hashes(ranges: Ranges, firsts: Ints) -> Ints:
    """Return a number for each nest, which its operators' names and inputs decide."""
    mixed = (ranges.name.astype(np.uint64) << np.uint64(32)) | ranges.inputs.astype(np.uint64)
    for _ in range(2):
        mixed = mixed * _MIX
        mixed ^= mixed >> np.uint64(29)
    return np.add.reduceat(mixed, firsts).view(np.int64)


def _events(
    trace: Trace, ranges: Ranges, first: int, end: int, sort: int
) -> Iterator[OperatorEvent]:
    enclosing_ends_us: list[float] = []
    for row in range(first, end):
        middle_us = (ranges.start_us[row] + ranges.end_us[row]) / 2
        while enclosing_ends_us and enclosing_ends_us[-1] <= middle_us:
            enclosing_ends_us.pop()
        shapes, dtype, arguments = decode_inputs(trace.inputs[ranges.inputs[row]])
        yield OperatorEvent(
            name=trace.names[ranges.name[row]],
            depth=min(len(enclosing_ends_us), MAX_DEPTH),
            own_us=0.0,
            stage=Stage.BACKWARD,  # So that each convolution's backward sees those that follow.
            shapes=shapes,
            dtype=dtype,
            arguments=arguments,
            call=sort,
        )
        enclosing_ends_us.append(ranges.end_us[row])


def flops_on(launches: Launches, products: Products) -> TracedFlops:
    ranges = products.ranges
    uncounted_us = 0.0
    uses_tf32 = None
    if launches.device is None:
        times_us = ranges.duration_us
    else:
        work = launches.work
        rows = _product_of_each_kernel(launches, ranges)
        has_one = (rows >= 0) & launches.is_the_models
        times_us = np.bincount(rows[has_one], work.duration_us[has_one], len(ranges)).astype(float)
        is_a_product = launches.names.match(work, names.ANY_PRODUCT) & launches.computes
        is_a_product |= work.kind == GRAPH
        is_a_product &= np.isfinite(launches.launched_us)  # The rest is from before the trace.
        uncounted_us = work.duration_us[is_a_product & ~has_one].sum()
        is_float32 = has_one & np.append(products.is_a_float32_matmul, False)[rows]
        if is_float32.any():
            is_tf32 = launches.names.match(work, names.TF32)[is_float32]
            float32_us = work.duration_us[is_float32]
            uses_tf32 = bool(float32_us[is_tf32].sum() > float32_us[~is_tf32].sum())
    is_counted = ~np.isnan(products.flops)
    ran_here = is_counted & (times_us > 0)
    return TracedFlops(
        start_us=ranges.start_us[ran_here],
        flops=products.flops[ran_here],
        counted_us=float(times_us[is_counted].sum()),
        uncounted_us=float(uncounted_us + times_us[~is_counted].sum()),
        uses_tf32=uses_tf32,
    )


def _product_of_each_kernel(launches: Launches, ranges: Ranges) -> Ints:
    """Return the row of the product that launched each piece of work, or -1."""
    calls = launches.trace.calls
    of_calls = np.full(len(calls) + 1, -1)  # The last stands for a call that was not recorded.
    calls_by_thread = rows_by(calls.track)
    for thread, rows in rows_by(ranges.track).items():
        own = calls_by_thread.get(thread, NO_ROWS)
        called_us = (calls.start_us[own] + calls.end_us[own]) / 2
        begun = np.searchsorted(ranges.start_us[rows], called_us, "right")
        latest = rows[begun - 1]
        of_calls[own] = np.where((begun > 0) & (called_us < ranges.end_us[latest]), latest, -1)
    return of_calls[launches.call]
