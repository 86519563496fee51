"""What a GPU's own readings say. The rules are the same for a live run and for a log."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from whyidle.analysis.machine.gpu_health import BUSY_PCT, IDLE_PCT, GpuHealth
from whyidle.model.summary import Finding
from whyidle.rules.finding import finding
from whyidle.rules.memory import FULL_SHARE
from whyidle.units import size

THROTTLED_SHARE = 0.25
# A card that is worked hard sits at its own power limit, by design, but with a higher clock.
USUAL_CAPPED_CLOCK_SHARE = 0.6
SWINGING_SHARE, FEWEST_SWINGS = 0.15, 3
FULL_UTIL_PCT = 80
LIGHT_POWER_SHARE, LIGHT_SM_PCT = 0.4, 50
CRIPPLED_LINK_SHARE = 0.25


def name_of(health: GpuHealth) -> str:
    gpu = health.gpu
    return f"GPU {gpu.index}" + (f" of {gpu.host}" if gpu.host else "")


def throttled(health: GpuHealth) -> Iterator[Finding]:
    throttle = health.throttle
    if throttle is None or throttle.share < THROTTLED_SHARE:
        return
    clock_share = throttle.clock_mhz / throttle.full_clock_mhz
    limit_w, default_w = health.highest("power_limit_w"), health.highest("default_power_limit_w")
    evidence = (
        f"In {throttle.share:.0%} of its busy readings it runs at {throttle.clock_mhz:,.0f} of "
        f"{throttle.full_clock_mhz:,.0f} MHz"
    )
    is_a_fault = throttle.cause == "thermal" or clock_share < USUAL_CAPPED_CLOCK_SHARE
    if throttle.cause == "thermal":
        evidence += f", at {throttle.temperature_c:.0f} C" if throttle.temperature_c else ""
        fix = "Check its fans and airflow. If it is rented, ask for another."
    else:
        evidence += f", at {throttle.power_w:.0f} W" if throttle.power_w else ""
        fix = "Heavy work is meant to reach the limit. If the clock stays low, check the supply."
        if limit_w and default_w and limit_w < default_w:
            evidence += f". Its limit is set to {limit_w:.0f} W, of a usual {default_w:.0f} W"
            is_a_fault, fix = True, f"Raise the limit: sudo nvidia-smi -pl {default_w:.0f}"
    if throttle.is_inferred:
        evidence += ". The driver's reasons were not logged; clocks_event_reasons.active has them"
    found = finding(
        "THROTTLED",
        "warning" if is_a_fault else "info",
        headline=f"{'heat' if throttle.cause == 'thermal' else 'power'} holds down the clock of "
        f"{name_of(health)}.",
        evidence=f"{evidence}.",
        fix=fix,
        cause=throttle.cause,
    )
    lost_share = throttle.share * (1 - clock_share) * min(health.util_pct or 0, 100) / 100
    found["speedup_range"] = [1.0, 1 / (1 - lost_share)]
    yield found


def bursty(health: GpuHealth) -> Iterator[Finding]:
    if min(health.idle_share, health.busy_share) < SWINGING_SHARE or health.swings < FEWEST_SWINGS:
        return
    yield finding(
        "BURSTY_GPU",
        "warning",
        headline=f"{name_of(health)} swings between idle and busy.",
        evidence=f"{health.busy_share:.0%} of its readings are {BUSY_PCT}% or more, and "
        f"{health.idle_share:.0%} are {IDLE_PCT}% or less. It falls idle {health.swings:,} times.",
        fix="Look for what comes round: loading, worker start-up, checkpoints or validation.",
    )


def busy_but_light(health: GpuHealth) -> Iterator[Finding]:
    util_pct, limit_w = health.util_pct or 0, health.highest("power_limit_w")
    if util_pct < FULL_UTIL_PCT or any(throttled(health)):
        return
    if health.sm_active_pct is not None:
        if health.sm_active_pct >= LIGHT_SM_PCT:
            return
        light = f"its SMs are active {health.sm_active_pct:.0f}% of the time"
    elif health.power_w and limit_w and health.power_w < LIGHT_POWER_SHARE * limit_w:
        light = f"it draws {health.power_w:.0f} of {limit_w:.0f} W"
    else:
        return
    yield finding(
        "BUSY_BUT_LIGHT",
        "warning",
        headline=f"{name_of(health)} is busy, but does little.",
        evidence=f"Utilization is {util_pct:.0f}%, yet {light}. Likely causes, in order: kernels "
        "too small to fill it; collectives that wait for another rank; memory-bound kernels.",
        fix="Try a larger batch. `whyidle run --profile` shows the kernels.",
    )


def degraded_link(health: GpuHealth) -> Iterator[Finding]:
    """An idle card slows its link to save power, so only busy readings count."""
    (generation, lanes), shares, facts = health.link, [], []
    if generation and (full := health.highest("max_pcie_generation")) and generation < full:
        shares.append(2 ** max(generation - full, -8))
        facts.append(f"generation {generation:.0f} of {full:.0f}")
    if lanes and (full := health.highest("max_pcie_lanes")) and lanes < full:
        shares.append(lanes / full)
        facts.append(f"{lanes:.0f} of {full:.0f} lanes")
    if facts:
        share = shares[0] * (shares[-1] if len(shares) > 1 else 1)
        yield finding(
            "PCIE_DEGRADED",
            "warning" if share <= CRIPPLED_LINK_SHARE else "info",
            headline=f"the PCIe link of {name_of(health)} runs at {share:.0%} of its rate.",
            evidence=f"Even while busy it has {' and '.join(facts)}. That slows copies, and "
            "collectives that have no NVLink.",
            fix="Reseat the card or move it to a full slot. If it is rented, ask for another.",
        )


def memory_is_full(health: GpuHealth) -> Iterator[Finding]:
    used, total = health.highest("memory_used_bytes"), health.highest("memory_total_bytes")
    if used and total and used >= FULL_SHARE * total:
        yield finding(
            "MEMORY_PRESSURE",
            "info",
            headline=f"the memory of {name_of(health)} is nearly full.",
            evidence=f"{size(used)} of {size(total)} was taken. That includes what the framework "
            "only keeps in reserve.",
            fix="If the job runs out, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or "
            "use a smaller batch.",
            cause="device",
        )


RULES: tuple[Callable[[GpuHealth], Iterator[Finding]], ...] = (
    throttled,
    bursty,
    busy_but_light,
    degraded_link,
    memory_is_full,
)


def health_findings(healths: list[GpuHealth]) -> list[Finding]:
    """One for each rule, about the GPU that has it worst."""
    found = []
    for rule in RULES:
        hits = [(each, health) for health in healths for each in rule(health)]
        if hits:
            worst, _ = max(hits, key=lambda hit: (hit[0]["severity"] != "info", _most(hit[0])))
            others = [name_of(health) for each, health in hits if each is not worst]
            if others:
                more = f" and {len(others) - 4} more" if len(others) > 4 else ""
                worst["evidence"] += f" Likewise {', '.join(others[:4])}{more}."
            found.append(worst)
    return found


def _most(found: Finding) -> float:
    return (found.get("speedup_range") or [1.0])[-1]
