"""Findings that name time which the step loses. Only time that the device waits is counted."""

from __future__ import annotations

from whyidle.model.report import Finding, Severity
from whyidle.rules.finding import Evidence, finding
from whyidle.units import count, milliseconds, number

# Below these shares of the step, the cure rarely repays the change. Residual gets more room,
# because it holds the bookkeeping that every loop has.
INPUT_SHARE = 0.15
H2D_SHARE = 0.15
RESIDUAL_SHARE = 0.20
CRITICAL_SHARE = 0.40
# Any loop spends this much on being a loop, and on being measured.
SMALLEST_LOSS_MS = 0.25

# One phase can look starved because it ends in a sync, so most of the model's time must.
STARVED_SHARE_OF_MODEL = 0.5
STARVED_SHARE = 0.25
# A GPU that the driver calls this busy is not waiting for launches, whatever the lag says.
BUSY_UTIL_PCT = 90


def input_bound(seen: Evidence) -> Finding | None:
    steady, loader = seen.steady, seen.steady.loader
    lost_ms = steady.phases_ms.get("input", 0.0)
    if not _matters(seen, lost_ms, INPUT_SHARE):
        return None
    evidence = f"Waiting for batches takes {_of_the_step(seen, lost_ms)}."
    hidden_ms = steady.host_input_ms - lost_ms
    if hidden_ms > 0.1 * lost_ms:
        evidence += f" Queued GPU work hides another {milliseconds(hidden_ms)}."

    cause = None
    if loader is None:
        fix = "Prepare batches ahead of time, in other processes: a DataLoader with workers does."
    elif loader.workers == 0:
        evidence += " The DataLoader has no workers."
        fix = "Set num_workers on the DataLoader, so that batches load while the model runs."
        if seen.usable_cores is not None and seen.usable_cores < 2:
            fix = (
                "With one usable core, do less work per sample, or get more cores and add workers."
            )
    elif steady.opening_ms > lost_ms / 2:
        cause = "worker_startup"
        evidence += " Most of it comes at the start of each epoch."
        fix = (
            "Make epochs longer, so that the workers start from an empty queue less often."
            if loader.persistent
            else "Set persistent_workers=True, so that workers are not started for each epoch."
        )
    else:
        evidence += f" The DataLoader's {count(loader.workers, 'worker')} cannot keep up."
        fix = (
            "If cores are free, raise num_workers. If not, do less work per sample: decode and "
            "resize once, or augment on the GPU."
        )
    return _loss(
        seen,
        "INPUT_BOUND",
        lost_ms,
        "waits for data",
        evidence,
        fix,
        cause,
        loader.where if loader else None,
    )


def h2d_bound(seen: Evidence) -> Finding | None:
    lost_ms = seen.steady.phases_ms.get("h2d", 0.0)
    if not _matters(seen, lost_ms, H2D_SHARE):
        return None
    copied_mib = seen.steady.copied_mib
    size = f" {number(copied_mib)} MiB" if copied_mib >= 0.01 else ""
    return _loss(
        seen,
        "H2D_BOUND",
        lost_ms,
        "goes to copying data to the GPU",
        f"Copying{size} takes {_of_the_step(seen, lost_ms)}.",
        "Use pin_memory=True with .to(device, non_blocking=True), and send fewer bytes: copy "
        "uint8 and convert on the GPU.",
    )


def residual_heavy(seen: Evidence) -> Finding | None:
    steady = seen.steady
    lost_ms = steady.phases_ms["residual"]
    if not steady.model_ms or not _matters(seen, lost_ms, RESIDUAL_SHARE):
        return None
    evidence = f"Time outside input, copies and the model takes {_of_the_step(seen, lost_ms)}."
    fix = (
        "Look at what runs between the model's calls: logging, checkpoints, metrics. Wrap "
        'suspects in whyidle.span("name") to time them.'
    )
    cause = None
    # A span that is longer than the residual holds model time too, and explains nothing.
    spans = [(ms, name) for name, ms in steady.spans_ms.items() if lost_ms / 2 < ms <= lost_ms]
    if steady.validation_ms > lost_ms / 2:
        cause = "validation"
        evidence += (
            f" {milliseconds(steady.validation_ms)} of that runs a model without training it: "
            "validation, sampling or rollouts."
        )
        fix = "Do that less often, on fewer samples, or in larger batches."
    elif spans:
        span_ms, name = max(spans)
        evidence += f' The span "{name}" is {milliseconds(span_ms)} of that.'
        fix = f'Run "{name}" less often, or move it off the training thread.'
    elif "input" not in steady.phases_ms:
        evidence += " No DataLoader was seen, so that includes loading data."
        fix = (
            'Wrap the code that makes a batch in whyidle.span("input"), to tell it from logging '
            "and checkpoints."
        )
    return _loss(
        seen, "RESIDUAL_HEAVY", lost_ms, "is spent outside the model", evidence, fix, cause
    )


def launch_bound(seen: Evidence) -> Finding | None:
    steady = seen.steady
    if steady.supply_ms is None or (seen.gpu_util_pct or 0) >= BUSY_UTIL_PCT:
        return None
    starved_ms = steady.supply_ms.starved
    if starved_ms < STARVED_SHARE_OF_MODEL * steady.model_ms:
        return None
    if not _matters(seen, starved_ms, STARVED_SHARE):
        return None
    return finding(
        "LAUNCH_BOUND",
        "warning",
        headline="the GPU finishes kernels faster than Python launches them.",
        evidence=(
            f"The GPU's queue was empty at the end of phases that take "
            f"{_of_the_step(seen, starved_ms)}."
        ),
        fix=(
            "Give each launch more work: a larger batch, a fused optimizer, or "
            'torch.compile(model, mode="reduce-overhead").'
        ),
    )


def _matters(seen: Evidence, lost_ms: float, share: float) -> bool:
    return lost_ms >= SMALLEST_LOSS_MS and seen.share(lost_ms) >= share


def _of_the_step(seen: Evidence, time_ms: float) -> str:
    return f"{milliseconds(time_ms)} of a {milliseconds(seen.steady.mean_ms)} step"


def _loss(
    seen: Evidence,
    kind: str,
    lost_ms: float,
    what: str,
    evidence: str,
    fix: str,
    cause: str | None = None,
    where: str | None = None,
) -> Finding:
    share = seen.share(lost_ms)
    severity: Severity = "critical" if share >= CRITICAL_SHARE else "warning"
    return finding(
        kind,
        severity,
        headline=f"{share:.0%} of each step {what}.",
        evidence=evidence,
        fix=fix,
        cause=cause,
        where=where,
        lost_ms=lost_ms,
        speedup=1 / (1 - share) if share < 1 else None,
    )
