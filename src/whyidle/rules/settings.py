"""Switches that are set the slow way. Each is raised only where the run shows that it matters."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.arrays import max_of
from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, at, finding
from whyidle.rules.forecast import Gain, bounded, loss
from whyidle.rules.healthy import MODEL_SHARE
from whyidle.units import count, size

IDLE_GPU_PCT = 10
TENSOR_CORES_SINCE, BF16_SINCE = 7, 8  # Compute capabilities: Volta and Ampere.
# Matrix products in 16 bits are several times faster, and the rest of a model is not.
MOST_PRECISION_GAIN = 2 / 3
MOST_AUTOTUNE_GAIN = 0.2
SPARE_MEMORY_SHARE = 0.3
UNDERUSED_PCT = 70
FIXED_SHAPES = 3  # Training, its last batch, and validation.


def debug_mode(seen: Evidence) -> Iterator[Finding]:
    settings, overlap = seen.stats.process.settings, seen.causes.overlap
    phases_ms = seen.steady.phases_ms
    if (recording_ms := seen.causes.anomaly_ms) is not None:
        # Samples miss what is done in C++. Left alone, forward is about half of backward.
        excess_ms = phases_ms.get("forward", 0.0) - phases_ms.get("backward", 0.0) / 2
        likely_ms = min(max(excess_ms, recording_ms), 2 * recording_ms)
        # Backward checks each result for NaN, which can take most of it, and syncs on a device.
        checks_ms = overlap.starved_ms if overlap else phases_ms.get("backward", 0.0)
        seen.explained_ms["launches"] += overlap.starved_ms if overlap else 0
        found = loss(
            seen,
            "DEBUG_MODE",
            recording_ms,
            "or more goes to anomaly detection",
            evidence=f"Recording a traceback for each operator takes "
            f"{seen.of_the_step(recording_ms)}. Checking each gradient for NaN comes on top.",
            fix=f"Turn off autograd's anomaly detection{at(settings.anomaly_switch)}.",
            cause="anomaly_detection",
            where=settings.anomaly_switch,
            gain=Gain(likely_ms, recording_ms, min(likely_ms + checks_ms, seen.steady.model_ms)),
        )
        if overlap and found["severity"] == "info":
            found["severity"] = "warning"
        yield found
    if settings.launch_blocking and overlap:
        seen.explained_ms["launches"] += overlap.starved_ms
        found = finding(
            "DEBUG_MODE",
            "warning",
            headline="the host waits for every kernel.",
            evidence="CUDA_LAUNCH_BLOCKING=1 is set, so nothing that the host does overlaps the "
            "GPU's work.",
            fix="Unset CUDA_LAUNCH_BLOCKING.",
            cause="launch_blocking",
        )
        # The host's work, the kernels and the wake-ups now take turns. The longest would remain.
        yield bounded(seen, found, seen.steady.mean_ms * 2 / 3)


def gpu_unused(seen: Evidence) -> Iterator[Finding]:
    process = seen.stats.process
    if process.device is not None:
        yield from _spare_gpus(seen)
        return
    idle = [gpu for gpu in seen.gpus if (gpu["util_pct_mean"] or 0) <= IDLE_GPU_PCT]
    if not idle or not seen.steady.model_ms:
        return
    cpu_build = process.settings.gpu_build is False
    found = finding(
        "GPU_UNUSED",
        "warning",
        headline="the model runs on the CPU beside an idle GPU.",
        evidence=f"GPU {idle[0]['index']} is visible to the job, "
        + ("but this torch was built without CUDA." if cpu_build else "and no tensor was on it."),
        fix="Install a CUDA build of torch."
        if cpu_build
        else "Check torch.cuda.is_available(), and move the model and batches with .to(device).",
        cause="cpu_build" if cpu_build else "model_on_cpu",
    )
    yield bounded(seen, found, seen.steady.model_ms)


def _spare_gpus(seen: Evidence) -> Iterator[Finding]:
    spare = seen.spare_gpus
    if spare and seen.share(seen.steady.model_ms) >= MODEL_SHARE and not seen.found:
        yield finding(
            "GPU_UNUSED",
            "info",
            headline=f"the job leaves {count(len(spare), 'GPU')} idle.",
            evidence=f"It can see GPU {', '.join(map(str, spare))}, which nothing used.",
            fix="Train on all of them with torchrun and DistributedDataParallel, or rent fewer.",
            cause="spare_gpu",
        )


_BF16 = 'Run forward under torch.autocast("cuda", dtype=torch.bfloat16)'


def _kernels_set_the_pace(seen: Evidence) -> bool:
    overlap = seen.causes.overlap
    busy_ms = seen.steady.model_ms - overlap.starved_ms - overlap.unclear_ms if overlap else 0.0
    return seen.share(busy_ms) >= 0.5


def full_precision(seen: Evidence) -> Iterator[Finding]:
    process = seen.stats.process
    settings, capability = process.settings, process.compute_capability or 0
    if capability < TENSOR_CORES_SINCE or not _kernels_set_the_pace(seen):
        return
    if seen.causes.autocast or settings.tf32 or (settings.float32_share or 0) < 0.9:
        return
    unseen, fix = "neither autocast nor TF32 was seen.", precision_fix(capability)
    if settings.convolutional and capability >= BF16_SINCE:
        unseen = "autocast was not seen. Only convolutions get TF32 by default."
        fix = f"{_BF16}."
    found = finding(
        "FULL_PRECISION",
        "info",
        headline="the GPU does its matrix products in float32.",
        evidence=f"Its kernels set the pace, the weights are float32, and {unseen}",
        fix=fix,
    )
    yield bounded(seen, found, MOST_PRECISION_GAIN * seen.steady.model_ms)


def precision_fix(compute_capability: int) -> str:
    if compute_capability < BF16_SINCE:
        return 'Run forward under torch.autocast("cuda"), with a GradScaler.'
    return f'{_BF16}, or call torch.set_float32_matmul_precision("high").'


def cudnn_benchmark_off(seen: Evidence) -> Iterator[Finding]:
    process = seen.stats.process
    if process.settings.cudnn_benchmark or not process.settings.convolutional:
        return
    is_fixed = 0 < seen.causes.shapes.count <= FIXED_SHAPES
    if is_fixed and process.compute_capability and _kernels_set_the_pace(seen):
        found = finding(
            "CUDNN_BENCHMARK",
            "info",
            headline="cuDNN may have faster kernels for these shapes.",
            evidence="The model has convolutions, its input shapes are fixed, and cudnn.benchmark "
            "is off.",
            fix="Set torch.backends.cudnn.benchmark = True.",
            cause="off",
        )
        yield bounded(seen, found, MOST_AUTOTUNE_GAIN * seen.steady.model_ms)


def small_batch(seen: Evidence) -> Iterator[Finding]:
    process = seen.stats.process
    peak = process.usage and max_of(process.usage, "device_peak_bytes")
    total = process.device_total_bytes
    if not peak or not total or peak > SPARE_MEMORY_SHARE * total:
        return
    underused = (seen.gpu_util_pct or 100) <= UNDERUSED_PCT and not seen.found
    if underused or seen.earlier("LAUNCH_BOUND"):
        yield finding(
            "SMALL_BATCH",
            "info",
            headline="the GPU has room for a larger batch.",
            evidence=f"It is short of work, and tensors peaked at {size(peak)} of {size(total)}.",
            fix="Double the batch for as long as samples per second rise, and retune the "
            "learning rate.",
        )
