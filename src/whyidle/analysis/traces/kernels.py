"""What a device's busy time is made of."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.launches import Launches
from whyidle.model.arrays import Mask
from whyidle.model.summary import Copies, Kernel
from whyidle.model.trace import COPY, KERNEL

# About what a launch costs the host.
SHORT_US = 10
TOP = 10


@dataclass(frozen=True)
class KernelStats:
    """A device's kernels and copies, summed up."""

    kernel_count: int
    median_kernel_us: float | None
    short_share: float | None  # Of the kernels.
    tensor_core_share: float | None  # Of their time, less communication's.
    other_products_us: float  # Matrix products and convolutions that use no tensor core.
    top: list[Kernel]
    copies: list[Copies]


def measure_work(launches: Launches, counted: Mask) -> KernelStats:
    work = launches.work
    duration_us = launches.work.duration_us
    kernels = counted & (work.kind == KERNEL)
    computes = kernels & launches.computes
    on_tensor_cores = launches.names.match(work, names.TENSOR_CORES)
    products = computes & launches.names.match(work, names.MATRIX_PRODUCT)
    compute_us = duration_us[computes].sum()
    times_us = np.bincount(work.name[kernels], duration_us[kernels])
    counts = np.bincount(work.name[kernels])
    median_us = None
    short_share = None
    if kernels.any():
        median_us = float(np.median(duration_us[kernels]))
        short_share = float(np.mean(duration_us[kernels] < SHORT_US))
    tensor_core_share = None
    if compute_us:
        tensor_core_share = float(duration_us[computes & on_tensor_cores].sum() / compute_us)
    return KernelStats(
        kernel_count=int(np.count_nonzero(kernels)),
        median_kernel_us=median_us,
        short_share=short_share,
        tensor_core_share=tensor_core_share,
        other_products_us=float(duration_us[products & ~on_tensor_cores].sum()),
        top=[
            Kernel(
                name=names.short_kernel_name(launches.names.texts[number]),
                count=int(counts[number]),
                time_us=float(times_us[number]),
            )
            for number in np.argsort(-times_us, kind="stable")[:TOP]
            if counts[number]
        ],
        copies=_copies(launches, counted & (work.kind == COPY)),
    )


def _copies(launches: Launches, counted: Mask) -> list[Copies]:
    work = launches.work
    is_pageable = launches.names.match(launches.work, names.PAGEABLE)
    directions = {
        "h2d": launches.uploads,
        "d2h": launches.downloads,
        "d2d": ~launches.uploads & ~launches.downloads,
    }
    groups = [
        (direction, pageable, counted & goes_there & (is_pageable == pageable))
        for direction, goes_there in directions.items()
        for pageable in (True, False)
    ]
    return [
        Copies(
            direction=direction,
            pageable=pageable,
            count=int(np.count_nonzero(rows)),
            bytes=float(work.size_bytes[rows].sum()) or None,
            time_us=float(work.duration_us[rows].sum()),
        )
        for direction, pageable, rows in groups
        if rows.any()
    ]
