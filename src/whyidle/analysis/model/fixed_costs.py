"""Estimates the part of a model's time that stays when it is given fewer tokens."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.model.model_facts import ModelFacts
from whyidle.analysis.model.peaks import GENERIC_GPU, MIN_KERNEL_MS
from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.process import Process

# Measured on small transformers, on one core of a server: an operator with the Python around it,
CPU_OPERATOR_MS = 0.025
# and the pace at which a product with few rows goes through its weights.
CPU_BYTES_PER_S = 8e9
MIN_RUNNING_SHARE = 0.05
# CUDA queues about this many launches. With more in a step, the host waits inside them unseen.
LAUNCH_QUEUE = 1000
# What an eager operator costs the host, with the Python around it, in launch-bound traces.
HOST_OPERATOR_MS = 0.02


def operators_ms(operator_count: float, is_on_a_device: bool) -> float:
    """Return the time of so many operators that have next to no work."""
    if is_on_a_device:
        return operator_count * MIN_KERNEL_MS
    return operator_count * CPU_OPERATOR_MS


def weights_ms(process: Process, model: ModelFacts | None) -> float:
    """Return the time of one pass over the largest model's weights."""
    settings = process.settings
    weight_bytes = settings.largest_model_weights * (2 + 2 * (settings.float32_share or 0))
    bytes_per_s = CPU_BYTES_PER_S
    if process.device:
        bytes_per_s = ((model and model.peaks) or GENERIC_GPU).bytes_per_s
    return 1000 * weight_bytes / bytes_per_s


def slowdown_by_neighbours(rank: RankFacts) -> float:
    """Return how many times longer any work on the CPU takes, for its waits for a core."""
    if rank.process.device:
        return 1.0
    return rank.step.ms / max(rank.step.ms - rank.core_wait_ms, MIN_RUNNING_SHARE * rank.step.ms)


def launches_ms(rank: RankFacts, operator_count: float) -> float:
    """Return what the host needs in each step to launch the model's kernels, whatever their size.

    A host that is far ahead waits for room in the queue, so its quickest step is the one to go by.
    """
    if rank.overlap is None:
        return 0.0
    if rank.overlap.starved_ms + rank.overlap.unclear_ms > rank.steady.model_ms / 2:
        return rank.overlap.host_model_ms
    idle = rank.sampled.idle
    edges = rank.sampled.table.steps.edges
    by_step_us = np.add.reduceat((idle.host_us - idle.waited_us) * idle.in_model, edges[:-1])
    host_ms = min(rank.overlap.host_model_ms, float(by_step_us[:-1].min()) / 1000)
    if operator_count > LAUNCH_QUEUE:
        return min(host_ms, operator_count * HOST_OPERATOR_MS)
    return host_ms
