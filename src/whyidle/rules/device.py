"""The host leaves the device without work: by waiting for it, by copying, or by slow launches."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.steps.device_idle import UNCLEAR_IDLE_SHARE
from whyidle.analysis.steps.transfers import CopyCost, SyncCost
from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, at
from whyidle.rules.forecast import Gain, gain_of, loss
from whyidle.units import milliseconds, number, size

SYNC_SHARE = 0.15
FURTHER_SYNC_SHARE = 0.05
# A sync leads the work that it exposes when dropping it gains this share of what curing that does.
HIDES_THE_LOADER, HIDES_THE_CODE = 0.85, 0.6
H2D_SHARE = 0.15
# A copy this small takes as long as an empty one, whatever memory it comes from.
SMALL_COPY_KIB = 64

# One phase can look starved because it ends in a sync, so most of the model's time must.
STARVED_SHARE_OF_MODEL = 0.5
STARVED_SHARE = 0.25
# A GPU that the driver calls this busy is not waiting for launches, whatever the lag says.
BUSY_UTIL_PCT = 90
# Of starved time, the share that is truly idle: about the median and the tenth percentile, both in
# random simulated phases and in the launch-bound traces of real GPUs.
USUAL_IDLE_SHARE, LOW_IDLE_SHARE = 0.8, 0.38


def sync_bound(seen: Evidence) -> Iterator[Finding]:
    stalls = [stall for stall in seen.causes.stalls if not stall.is_a_copy]
    if seen.earlier("DEBUG_MODE") or not seen.matters(sum(s.idle_ms for s in stalls), SYNC_SHARE):
        return
    for stall in stalls:
        if stall is not stalls[0] and not seen.matters(stall.idle_ms, FURTHER_SYNC_SHARE):
            return
        seen.explained_ms["launches"] += stall.in_model_ms
        lost_ms = _beside_the_work_it_exposes(seen, stall)
        subject, fix = _words_for(stall.method)
        yield loss(
            seen,
            "SYNC_BOUND",
            lost_ms,
            "is GPU idle time after a sync",
            evidence=_drains(stall, subject, lost_ms),
            fix=fix,
            where=stall.where,
            gain=Gain(lost_ms, stall.least_ms, stall.most_ms),
        )


def _words_for(method: str | None) -> tuple[str, str]:
    rarely = "Keep the value on the GPU, and read it back only every few dozen steps."
    fixed_shape = "Use torch.where or a product with the mask, whose shape the host knows."
    if method is None:
        return "A wait", f"{rarely} For a mask or nonzero, use torch.where."
    if method in ("__bool__", "equal", "allclose"):
        return (
            "Branching on a tensor",
            "Choose with torch.where, or check only every few dozen steps.",
        )
    if method.startswith("__"):
        return "Printing a tensor" if method == "__repr__" else "Reading a value", rarely
    return f".{method}()", rarely if method in ("item", "cpu", "tolist") else fixed_shape


def _beside_the_work_it_exposes(seen: Evidence, stall: SyncCost) -> float:
    """Where hiding some work gains what curing it does, the cure must not rank below by noise."""
    for found in seen.found:
        if found["kind"] == "INPUT_BOUND":
            leads = stall.is_a_copy and stall.before_input_ms > stall.idle_ms / 2
        else:  # Saving and emptying the cache sync anyway, and logging is best done rarely.
            leads = found["kind"] == "RESIDUAL_HEAVY" and found["cause"] != "user_code"
        if leads and gain_of(seen, found) > stall.idle_ms / 2:
            return min(stall.idle_ms, gain_of(seen, found))
    return stall.idle_ms


def exposes(seen: Evidence, stall: Finding, work: Finding) -> bool:
    """Whether a sync should lead a finding that gains more, because it is the easier fix."""
    is_a_sync = stall["kind"] == "SYNC_BOUND"
    if is_a_sync and work["kind"] == "INPUT_BOUND":
        return gain_of(seen, stall) >= HIDES_THE_LOADER * gain_of(seen, work)
    blocks = is_a_sync or (stall["kind"], stall["cause"]) == ("H2D_BOUND", "blocking")
    hides_enough = gain_of(seen, stall) >= HIDES_THE_CODE * gain_of(seen, work)
    return blocks and work["cause"] == "user_code" and hides_enough


def _drains(stall: SyncCost, subject: str, idle_ms: float) -> str:
    often = f" {stall.calls:.0f} times a step" if stall.calls and stall.calls >= 1.5 else ""
    text = (
        f"{subject}{at(stall.where)} empties the GPU's queue{often}. The GPU then idles for "
        f"{milliseconds(idle_ms)} a step while the host catches up."
    )
    return text + (f" Others follow at {', '.join(stall.followers)}." if stall.followers else "")


def h2d_bound(seen: Evidence) -> Iterator[Finding]:
    copy_ms, copies = seen.unexplained_ms("h2d"), seen.causes.copies
    stall = next((stall for stall in seen.causes.stalls if stall.is_a_copy), None)
    idle_ms = _beside_the_work_it_exposes(seen, stall) if stall else 0.0
    if stall and idle_ms > copy_ms and seen.matters(idle_ms, H2D_SHARE):
        if seen.earlier("DEBUG_MODE"):
            return
        seen.explained_ms["launches"] += stall.in_model_ms
        yield loss(
            seen,
            "H2D_BOUND",
            idle_ms,
            "is GPU idle time after a blocking copy",
            evidence=_drains(stall, "A blocking copy", idle_ms),
            fix=f"Pass non_blocking=True{at(stall.where)}, and pin_memory=True to the DataLoader.",
            cause="blocking",
            where=stall.where,
            gain=Gain(idle_ms, stall.least_ms, stall.most_ms),
        )
    elif seen.matters(copy_ms, H2D_SHARE):
        cause, evidence, fix = of_the_copies(seen, copies, copy_ms)
        yield loss(
            seen,
            "H2D_BOUND",
            copy_ms,
            "goes to copying data to the GPU",
            evidence=evidence,
            fix=fix,
            cause=cause,
            where=copies.where if copies else None,
            # Pinned memory roughly halves a copy. Only overlap or fewer bytes remove the rest.
            gain=Gain(copy_ms, least_ms=copy_ms / 2),
        )


def of_the_copies(
    seen: Evidence, copies: CopyCost | None, copy_ms: float
) -> tuple[str | None, str, str]:
    fewer_bytes = "send fewer bytes: copy uint8 and convert on the GPU"
    pin = "Use pin_memory=True with .to(device, non_blocking=True)"
    if copies is None:
        return None, f"Copying takes {seen.of_the_step(copy_ms)}.", f"{pin}, and {fewer_bytes}."
    takes = f"{at(copies.where)} takes {seen.of_the_step(copies.time_ms)}"
    if copies.size_kib / copies.count < SMALL_COPY_KIB and copies.count >= 4:
        return (
            "blocking",
            f"Making {copies.count:.0f} small copies{takes}.",
            "Stack them on the host and copy once, with non_blocking=True.",
        )
    evidence = f"Copying{takes}"
    if copies.size_kib >= SMALL_COPY_KIB:
        rate_gb_per_s = copies.size_kib * 1024 / max(copies.time_ms, 1e-6) / 1e6
        evidence = f"Copying {size(copies.size_kib * 1024)}{takes}, at {number(rate_gb_per_s)} GB/s"
    if not copies.pinned:
        return "pageable", f"{evidence}, from pageable memory.", f"{pin}, and {fewer_bytes}."
    if copies.blocking:
        fix = f"Pass non_blocking=True, copy the next batch on a side stream, and {fewer_bytes}."
        return "blocking", f"{evidence}. It is pinned, but the host waits for it.", fix
    fix = f"Copy the next batch on a side stream while the model runs, or {fewer_bytes}."
    return "bandwidth", f"{evidence}. It is pinned, so the link is the limit.", fix


def idle_between_kernels(starved: float, unclear: float) -> float:
    return USUAL_IDLE_SHARE * starved + UNCLEAR_IDLE_SHARE * unclear


def launch_bound(seen: Evidence) -> Iterator[Finding]:
    overlap, util_pct = seen.causes.overlap, seen.gpu_util_pct
    if overlap is None or (util_pct or 0) >= BUSY_UTIL_PCT:
        return
    explained_ms = seen.explained_ms["launches"] + seen.explained_ms["forward"]
    starved_ms = overlap.starved_ms - explained_ms
    short_ms = starved_ms + UNCLEAR_IDLE_SHARE * overlap.unclear_ms
    if short_ms < STARVED_SHARE_OF_MODEL * (seen.steady.model_ms - explained_ms):
        return
    if not seen.matters(starved_ms, STARVED_SHARE):
        return
    idle_ms = idle_between_kernels(starved_ms, overlap.unclear_ms)
    if util_pct is not None:  # Kernels' time, by the driver's count.
        gaps_ms = seen.steady.model_ms - explained_ms - util_pct / 100 * seen.steady.mean_ms
        idle_ms = min(max(gaps_ms, LOW_IDLE_SHARE * starved_ms), short_ms)
    evidence = f"For {seen.of_the_step(starved_ms)}, the GPU has no kernel queued behind the last."
    spot = seen.causes.forward_spot
    is_one_function = spot is not None and spot.share >= 0.5
    if spot and spot.where and is_one_function:
        evidence += f" Most of forward's launches come from {spot.where}."
    has_syncs = any(stall.in_model_ms and not stall.is_a_copy for stall in seen.causes.stalls)
    graphs = (
        "torch.compile(model, dynamic=True), which fuses kernels"
        if seen.causes.shapes.count > 3 or has_syncs
        else 'CUDA graphs, as the shapes are fixed: torch.compile(model, mode="reduce-overhead")'
    )
    found = loss(
        seen,
        "LAUNCH_BOUND",
        idle_ms,
        "",
        evidence=evidence,
        fix=f"Give each launch more work: a larger batch, a fused optimizer, or {graphs}.",
        where=spot.where if spot and is_one_function else None,
        gain=Gain(idle_ms, LOW_IDLE_SHARE * starved_ms, 0.95 * (starved_ms + overlap.unclear_ms)),
    )
    found["headline"] = "the GPU finishes kernels faster than Python launches them."
    if found["severity"] == "critical":
        found["severity"] = "warning"  # The gaps between kernels are estimated, not measured.
    yield found
