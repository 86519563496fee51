"""The summary's `conditions`, `progress` and `work`, which are what `compare` needs of a run."""

from __future__ import annotations

import numpy as np

from whyidle.analysis.confidence import stretch_means
from whyidle.analysis.facts import Facts
from whyidle.analysis.steps.steady_state import SteadyState
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.analysis.steps.work_done import InputLayout
from whyidle.model.arrays import Floats
from whyidle.model.process import Process
from whyidle.model.run import Run
from whyidle.model.summary import HostReadings, Progress, Work
from whyidle.units import size

MAX_LOSSES = 400


def conditions(facts: Facts, host: HostReadings | None) -> dict[str, str]:
    found: dict[str, object] = {}
    if facts.run:
        found = _of_the_machine(facts, facts.run, host)
    elif facts.trace and facts.trace.device:
        found["gpu"] = facts.trace.device.card.name or None
    elif facts.sources.traceml:
        found["ranks"] = facts.sources.traceml.world_size
    if facts.stats:
        found |= _of_the_job(facts.stats)
    if facts.serving:
        found["server"] = facts.serving.figures["source"]
        found["model"] = facts.serving.figures["model"] or found.get("model")
        if facts.serving.is_in_process:
            found["input"] = None  # It would be the first prompt's length.
    return {name: str(value) for name, value in found.items() if value is not None}


def _of_the_machine(facts: Facts, run: Run, host: HostReadings | None) -> dict[str, object]:
    rank_count = 1
    if facts.group:
        rank_count = facts.group.attempt.world_size
    elif facts.attached:
        rank_count = len(facts.attached.ranks)
    cards = [gpu for gpu in facts.gpus if gpu["used_by_job"] is not False]
    names = {gpu["name"] or "unnamed" for gpu in cards}
    memories = {size(gpu["memory_total_bytes"]) for gpu in cards if gpu["memory_total_bytes"]}
    found: dict[str, object] = {**run.conditions, "ranks": rank_count}
    found["gpu"] = ", ".join(sorted(names)) or None
    if len(cards) > rank_count:
        found["gpu_count"] = len(cards)
    found["gpu_memory"] = ", ".join(sorted(memories)) or None
    if host and host["usable_cores"]:
        found["usable_cores"] = f"{host['usable_cores']:.4g}"
    return found


def _of_the_job(stats: StepStats) -> dict[str, object]:
    found: dict[str, object] = {**stats.process.conditions, "precision": _precision(stats.process)}
    if stats.steady is None:
        return found
    found["batch_size"] = stats.steady.work.batch_size
    if stats.steady.work.layout:
        found["input"] = _input_of(stats.steady.work.layout)
    loader = stats.steady.loader
    if loader:
        found |= {
            "loader.workers": loader.workers,
            "loader.pin_memory": loader.pins,
            "loader.persistent_workers": loader.persistent,
            "loader.prefetch_factor": loader.prefetch or 2,
            "data_file_system": loader.file_system,
        }
    return found


def _input_of(layout: InputLayout) -> str:
    """Return the input's shape and dtype, with N for the dimension that grows with the batch."""
    sizes = list(map(str, layout.shape))
    if layout.is_time_first:
        sizes[1] = "N"
    elif layout.name != "one_sample":
        sizes[0] = "N"
    return f"{' x '.join(sizes)} of {layout.dtype}"


def _precision(process: Process) -> str | None:
    settings = process.settings
    if settings.autocast and settings.autocast_dtype:
        return f"autocast to {settings.autocast_dtype}"
    if settings.autocast:
        return "autocast"
    if settings.float32_share is None:
        return None
    if settings.float32_share < 0.5:
        return "weights that are not float32"
    if settings.tf32:
        return "float32 with TF32"
    return "float32"


def progress(facts: Facts) -> Progress | None:
    if facts.sources.is_partial:
        return None
    if facts.serving:
        return _without_losses(np.array(facts.serving.token_ms))
    if facts.attached_rank and facts.attached_rank.steps:
        return _without_losses(facts.attached_rank.steps.step_ms)
    if facts.stats and facts.stats.steady:
        return _of_training(facts.stats.process, facts.stats.steady)
    if (
        not facts.stats
        and facts.trace
        and facts.trace.device
        and len(facts.trace.device.steps.step_us)
    ):
        return _without_losses(facts.trace.device.steps.step_us / 1000)
    return None


def work(facts: Facts) -> Work | None:
    if facts.stats is None or facts.stats.steady is None:
        return None
    done = facts.stats.steady.work
    return Work(
        samples_from=done.samples_from,
        tokens_from=done.tokens_from,
        tokens_error=done.tokens.error if done.tokens else None,
        is_padded=done.is_padded,
        layout=done.layout.name if done.layout else None,
        elements_per_step=done.elements_per_step,
        elements_per_sample=done.elements_per_sample,
        elements_error=done.elements_error,
        acting_batch_size=done.acting.batch_size if done.acting else None,
        acting_samples_per_step=done.acting.samples_per_step if done.acting else None,
        backward_passes_per_step=done.backward_passes_per_step,
    )


def _without_losses(times_ms: Floats) -> Progress:
    stretches_ms = []
    if len(times_ms):
        stretches_ms = stretch_means(times_ms)
    return Progress(
        stretches_ms=stretches_ms,
        tokens_per_sample=None,
        loss_passes=[],
        losses=[],
        is_scaled=False,
    )


def _of_training(process: Process, steady: SteadyState) -> Progress:
    passes = sorted(process.losses)
    # A power of two, so that any run of about this length keeps the same passes.
    stride = 1 << (len(passes) // MAX_LOSSES).bit_length()
    first_nan = next((number for number in passes if process.losses[number] is None), None)
    kept = [number for row, number in enumerate(passes) if row % stride == 0 or number == first_nan]
    tokens_per_sample = None
    if process.takes_tokens:
        tokens_per_sample = steady.work.elements_per_sample
    return Progress(
        stretches_ms=stretch_means(steady.step_ms),
        tokens_per_sample=tokens_per_sample,
        loss_passes=kept,
        losses=[process.losses[number] for number in kept],
        is_scaled=process.losses_are_scaled,
    )
