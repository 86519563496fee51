"""What to say of a step in which no loss stands out."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.model.summary import Finding
from whyidle.rules.device import BUSY_UTIL_PCT
from whyidle.rules.finding import Evidence, finding
from whyidle.units import milliseconds

MODEL_SHARE = 0.8
# With this much of the model's time in doubt, "the GPU was kept busy" would be a guess.
DOUBTFUL_SHARE = 0.25


def supply_is_unclear(seen: Evidence) -> bool:
    overlap = seen.causes.overlap
    if overlap is None or (seen.gpu_util_pct or 0) >= BUSY_UTIL_PCT:
        return False
    return overlap.starved_ms + overlap.unclear_ms > DOUBTFUL_SHARE * seen.steady.model_ms


def compute_bound(seen: Evidence) -> Finding | None:
    steady = seen.steady
    share = seen.share(steady.model_ms)
    if share < MODEL_SHARE:
        return None
    evidence = f"The model takes {milliseconds(steady.model_ms)} of {milliseconds(steady.mean_ms)}."
    process = seen.stats.process
    levers = ["mixed precision", "fused kernels"] if process.device else ["a GPU", "more cores"]
    levers += [] if process.compiles_us else ["torch.compile"]
    fix = f"To go faster, speed up the model: {', '.join(levers[:-1])} or {levers[-1]}."
    if process.device is None:
        evidence += " It runs on the CPU."
    elif supply_is_unclear(seen):
        evidence += (
            " Whether kernels or their launches set the pace is ambiguous: the GPU stays only a "
            "little behind the host."
        )
        fix = "Double the batch. If the step time barely grows, the job was launch-bound."
    elif overlap := seen.causes.overlap:
        # A phase that ends with a queue may have begun with none.
        is_sure = overlap.model_idle_bound_ms <= DOUBTFUL_SHARE * steady.model_ms
        is_sure |= (seen.gpu_util_pct or 0) >= BUSY_UTIL_PCT
        supply = "had work queued throughout" if is_sure else "ended each phase with a queue"
        evidence += f" The GPU {supply}."
    return finding(
        "COMPUTE_BOUND",
        "info",
        headline=f"the model's own work fills {share:.0%} of each step.",
        evidence=evidence,
        fix=fix,
    )


def waiting_for_requests(seen: Evidence) -> Iterator[Finding]:
    idle_ms = seen.causes.idle_ms
    seen.explained_ms["residual"] += idle_ms
    if seen.matters(idle_ms, 1 - MODEL_SHARE):
        yield finding(
            "WAITING_FOR_REQUESTS",
            "info",
            headline=f"for {seen.share(idle_ms):.0%} of the time the job has nothing to do.",
            evidence="It does not train, and between calls of the model it sleeps or waits on a "
            f"socket or a queue. The model takes {milliseconds(seen.steady.model_ms)} a request.",
            fix="Low utilization is no fault here. Send it more, or use a smaller GPU. If it is "
            "waiting for its own data, load that with a DataLoader's workers.",
        )


def balanced(seen: Evidence) -> Finding:
    phases_ms = seen.steady.phases_ms
    others = ", ".join(
        f"{name} {seen.share(phases_ms[name]):.0%}"
        for name in ("input", "h2d", "collective", "residual")
        if name in phases_ms
    )
    return finding(
        "BALANCED",
        "info",
        headline="no one cost stands out.",
        evidence=f"The model takes {seen.share(seen.steady.model_ms):.0%} of each step; {others}.",
        fix="Nothing here is worth much alone. A larger batch spreads the fixed costs of a step.",
    )
