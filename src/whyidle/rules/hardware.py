"""Would a faster GPU help, and where tuning has no more to give, which hardware is the limit?"""

from __future__ import annotations

from whyidle.model.summary import Finding, Hardware
from whyidle.rules.device import idle_between_kernels
from whyidle.rules.finding import Evidence
from whyidle.rules.forecast import loader_floor_ms
from whyidle.rules.healthy import MODEL_SHARE, supply_is_unclear
from whyidle.rules.input import LESS_WORK
from whyidle.rules.workers import limiting_hardware

HELPS, HELPS_A_LITTLE = 1.5, 1.15
# A device that idles less may be holding the host up with a full queue, which hides the host's
# own pace.
FULL_QUEUE_IDLE_SHARE = 0.05

_NAMES = {
    "cores": "the CPU cores",
    "storage": "the storage",
    "pcie": "the PCIe link",
    "gpu_memory": "GPU memory",
    "gpu": "the GPU itself",
}


def hardware(seen: Evidence, findings: list[Finding]) -> Hardware:
    step_ms, model_ms = seen.steady.mean_ms, seen.steady.model_ms
    speedup, limit = _with_a_gpu_twice_as_fast(seen), _limit(seen, findings)
    if speedup is not None:
        word = "Yes" if speedup >= HELPS else "A little" if speedup >= HELPS_A_LITTLE else "No"
        answer = f"{word}: one twice as fast gives {speedup:.1f}x."
    elif seen.stats.process.device is not None:
        answer = "Unknown: the device was not timed."
    elif seen.share(model_ms) >= MODEL_SHARE:
        answer = "Yes: the model runs on the CPU."
    else:
        left_ms = max(step_ms - model_ms, loader_floor_ms(seen))
        most = max(step_ms / left_ms, 1)
        answer = f"{'Perhaps' if most >= HELPS else 'No'}: no GPU could give over {most:.1f}x."
    return Hardware(
        faster_gpu_speedup=speedup,
        limit=limit,
        answer=answer + (f" Limit: {_NAMES[limit]}." if limit else ""),
    )


def _with_a_gpu_twice_as_fast(seen: Evidence) -> float | None:
    overlap, steady = seen.causes.overlap, seen.steady
    if overlap is None:
        return None
    busy_ms = steady.model_ms - idle_between_kernels(overlap.starved_ms, overlap.unclear_ms)
    host_ms = overlap.host_other_ms
    if 1 - seen.share(busy_ms) >= FULL_QUEUE_IDLE_SHARE:
        host_ms += overlap.host_model_ms
    new_ms = max(steady.mean_ms - busy_ms / 2, host_ms, loader_floor_ms(seen))
    return max(steady.mean_ms / new_ms, 1.0)


def _limit(seen: Evidence, findings: list[Finding]) -> str | None:
    """None while a change to the code or its settings is the next thing to try."""
    top = findings[0]
    kind, cause = top["kind"], top["cause"]
    if kind == "COMPUTE_BOUND":
        if any(found["kind"] == "MEMORY_PRESSURE" for found in findings):
            return "gpu_memory"
        if any(found["kind"] in ("FULL_PRECISION", "GPU_UNUSED") for found in findings):
            return None
        if seen.stats.process.device:
            return None if supply_is_unclear(seen) else "gpu"
        cores = seen.cores
        return "cores" if cores and (cores.job_running or 0) >= 0.8 * cores.usable else None
    if kind == "INPUT_BOUND":
        return limiting_hardware(seen) if cause in LESS_WORK else None
    return {
        ("H2D_BOUND", "bandwidth"): "pcie",
        ("MEMORY_PRESSURE", "device"): "gpu_memory",
        ("CPU_CONTENTION", "affinity"): "cores",
        ("CPU_CONTENTION", "quota"): "cores",
        ("CPU_CONTENTION", "workers"): "cores",
        ("HOST_PRESSURE", "io_wait"): "storage",
    }.get((kind, cause or ""))
