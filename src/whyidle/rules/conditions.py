"""The conditions of a run and how its training went, which is what `compare` needs of a summary."""

from __future__ import annotations

from whyidle.analysis.confidence import stretch_means
from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Process, Run
from whyidle.model.summary import GpuReadings, Progress
from whyidle.units import size

MOST_LOSSES = 400


def conditions(
    run: Run, stats: StepStats | None, gpus: list[GpuReadings], ranks: int, cores: float | None
) -> dict[str, str]:
    cards = [gpu for gpu in gpus if gpu["used_by_job"] is not False]
    memories = (gpu["memory_total_bytes"] for gpu in cards)
    found = {
        **run.conditions,
        "ranks": ranks,
        "gpu": ", ".join(sorted({gpu["name"] or "unnamed" for gpu in cards})) or None,
        "gpu_count": len(cards) if len(cards) > ranks else None,
        "gpu_memory": ", ".join(sorted(set(map(size, filter(None, memories))))) or None,
        "usable_cores": cores and f"{cores:.4g}",
    }
    if stats:
        process, loader = stats.process, stats.steady and stats.steady.loader
        found |= {**process.conditions, "precision": _precision(process)}
        if stats.steady and stats.steady.batch_size:
            found["batch_size"] = stats.steady.batch_size
        if loader:
            found |= {
                "loader.workers": loader.workers,
                "loader.pin_memory": loader.pins,
                "loader.persistent_workers": loader.persistent,
                "loader.prefetch_factor": loader.prefetch or 2,
                "data_file_system": loader.file_system,
            }
    return {name: str(value) for name, value in found.items() if value is not None}


def _precision(process: Process) -> str | None:
    settings = process.settings
    if settings.autocast:
        return f"autocast to {settings.autocast_dtype}" if settings.autocast_dtype else "autocast"
    if settings.float32_share is None:
        return None
    if settings.float32_share < 0.5:
        return "weights that are not float32"
    return "float32 with TF32" if settings.tf32 else "float32"


def progress(stats: StepStats | None) -> Progress | None:
    if stats is None or stats.steady is None:
        return None
    process = stats.process
    passes = sorted(process.losses)
    # Those that are kept are the same in any run of about this length. No NaN is left out.
    stride = 1 << max(len(passes) // MOST_LOSSES, 0).bit_length()
    first_nan = next((at for at in passes if process.losses[at] is None), None)
    passes = [at for row, at in enumerate(passes) if row % stride == 0 or at == first_nan]
    return Progress(
        stretches_ms=stretch_means(stats.steady.step_ms),
        tokens_per_sample=stats.steady.elements_per_sample if process.takes_tokens else None,
        loss_passes=passes,
        losses=[process.losses[at] for at in passes],
        is_scaled=process.losses_are_scaled,
    )
