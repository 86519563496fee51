"""What a device's busy time is made of."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle.analysis.traces import names
from whyidle.analysis.traces.launches import Launches
from whyidle.model.run import Mask
from whyidle.model.summary import Copies, Kernel
from whyidle.model.trace import COPY, KERNEL

# About what a launch costs the host.
SHORT_US = 10
TOP = 10


@dataclass(frozen=True)
class KernelStats:
    kernel_count: int
    median_kernel_us: float | None
    short_share: float | None  # Of the kernels.
    tensor_core_share: float | None  # Of their time, less communication's.
    other_products_us: float  # Matrix products and convolutions that use no tensor core.
    top: list[Kernel]
    copies: list[Copies]


def measure_work(feed: Launches, counted: Mask) -> KernelStats:
    work, duration_us = feed.work, feed.work.duration_us
    kernels = counted & (work.kind == KERNEL)
    computes = kernels & feed.computes
    on_tensor_cores = feed.names.match(work, names.TENSOR_CORES)
    products = computes & feed.names.match(work, names.MATRIX_PRODUCT)
    compute_us = duration_us[computes].sum()
    times_us = np.bincount(work.name[kernels], duration_us[kernels])
    counts = np.bincount(work.name[kernels])
    return KernelStats(
        kernel_count=int(np.count_nonzero(kernels)),
        median_kernel_us=float(np.median(duration_us[kernels])) if kernels.any() else None,
        short_share=float(np.mean(duration_us[kernels] < SHORT_US)) if kernels.any() else None,
        tensor_core_share=float(duration_us[computes & on_tensor_cores].sum() / compute_us)
        if compute_us
        else None,
        other_products_us=float(duration_us[products & ~on_tensor_cores].sum()),
        top=[
            Kernel(
                name=names.short_kernel_name(feed.names.texts[number]),
                count=int(counts[number]),
                time_us=float(times_us[number]),
            )
            for number in np.argsort(-times_us, kind="stable")[:TOP]
            if counts[number]
        ],
        copies=_copies(feed, counted & (work.kind == COPY)),
    )


def _copies(feed: Launches, counted: Mask) -> list[Copies]:
    work, is_pageable = feed.work, feed.names.match(feed.work, names.PAGEABLE)
    directions = {
        "h2d": feed.uploads,
        "d2h": feed.downloads,
        "d2d": ~feed.uploads & ~feed.downloads,
    }
    return [
        Copies(
            direction=direction,
            pageable=pageable,
            count=int(np.count_nonzero(own)),
            bytes=float(work.size_bytes[own].sum()) or None,
            time_us=float(work.duration_us[own].sum()),
        )
        for direction, goes_there in directions.items()
        for pageable in (True, False)
        if (own := counted & goes_there & (is_pageable == pageable)).any()
    ]
