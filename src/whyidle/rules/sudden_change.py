"""SLOWING_DOWN with the cause `sudden`: steps that turned slow at one point of the run."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps.slow_stretch import MIN_STEP_GROWTH
from whyidle.analysis.steps.sudden_change import Shift, SuddenChange
from whyidle.analysis.steps.work_per_step import more_work_explains
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import SLOWING_DOWN
from whyidle.model.summary import Severity
from whyidle.rules.wording import line_of, place
from whyidle.units import duration, milliseconds, phase_label, size

MODEL_PHASES = ("forward", "backward", "optimizer")

# These are all policies. Slow steps that passed must have cost this share of the run.
MIN_PASSED_SHARE = 0.05
MIN_RISE_MS = 1
MIN_SLOW_S = 0.5
# Whatever slows steps for this long is more than a shared machine's noise.
LONG_S = 60
# In less time, a neighbour on the same core or cache can slow CPU work by up to this factor,
NOISE_FACTOR = 2
# and a model on the CPU by this one, or by any for this long.
MODEL_NOISE_FACTOR = 2.5
MODEL_NOISE_S = 2
# A wait for cores that grew by this share of the time is the cause. It counts once it has lasted.
MIN_CORE_WAIT_RISE = 0.1
CORE_WAIT_NOISE_S = 10
# Batches that workers made during warm-up hide a slow loader for up to this many steps each.
STEPS_PER_PREFETCHED_BATCH = 5

MIN_NAMED_PHASE_SHARE = 0.2  # Of the growth.
MAX_CLOCK_FACTOR = 0.9
MIN_SWAP_RISE_BYTES_PER_S = 1 << 20
MIN_DISK_RISE_BYTES_PER_S = 10 << 20
# The usual pace is measured on other steps than the slow ones, and may be off by this share.
GAIN_TOLERANCE = 0.1


def is_a_fault(rank: RankFacts, change: SuddenChange) -> bool:
    """Return whether the change matters, and is neither noise nor more work."""
    step_ms = change.step_ms
    if step_ms.factor < MIN_STEP_GROWTH or step_ms.rise < MIN_RISE_MS or change.slow_s < MIN_SLOW_S:
        return False
    if change.last_step and not rank.step.matters(change.lost_ms, MIN_PASSED_SHARE):
        return False
    if _does_more_work(change) or _used_up_prefetched_batches(rank, change):
        return False
    if change.phase == "residual" and rank.request_wait_ms > change.lost_ms / 2:
        return False  # Fewer requests came.
    return _is_more_than_noise(rank, change)


def _does_more_work(change: SuddenChange) -> bool:
    is_in_the_model = change.phase in MODEL_PHASES
    if is_in_the_model and change.has_a_new_model:
        return True
    # The whole step, since a wait for workers that was hidden grows from nothing.
    return more_work_explains(change.work_growth, change.step_ms.factor, is_in_the_model)


def _used_up_prefetched_batches(rank: RankFacts, change: SuddenChange) -> bool:
    waits = rank.loader_waits
    if change.phase != "input" or waits is None or not waits.loader.workers:
        return False
    prefetched = waits.loader.workers * (waits.loader.prefetch or 2)
    # The further the workers fall behind in each step, the sooner they run out.
    steps_per_batch = min(
        1 + change.step_ms.after / change.step_ms.rise, STEPS_PER_PREFETCHED_BATCH
    )
    return change.steps_before * waits.batches_per_step < steps_per_batch * prefetched


def _is_more_than_noise(rank: RankFacts, change: SuddenChange) -> bool:
    if change.slow_s >= LONG_S:
        return True
    if _waits_for_cores(change):
        return change.slow_s >= CORE_WAIT_NOISE_S and change.step_ms.factor >= NOISE_FACTOR
    growth = change.phases_ms[change.phase].factor
    if change.phase not in MODEL_PHASES:
        return growth >= NOISE_FACTOR
    if change.slow_s < MODEL_NOISE_S:
        return False
    if rank.overlap and not rank.gpu_queue_is_unclear:
        return True  # The device sets the pace, and the host's neighbours do not slow it.
    return growth >= MODEL_NOISE_FACTOR


def _waits_for_cores(change: SuddenChange) -> bool:
    """Return whether waiting for a core is a large part of the time that was added."""
    share = change.core_wait_share
    if share is None or change.is_blocked:
        return False
    # On a machine that was already crowded, the share rises less than the wait does.
    added_wait_ms = share.after * change.step_ms.after - share.before * change.step_ms.before
    return share.rise >= MIN_CORE_WAIT_RISE and added_wait_ms >= change.step_ms.rise / 4


def sudden_claim(rank: RankFacts, change: SuddenChange) -> Claim:
    spot = change.spot
    if _waits_for_cores(change) or _clock_fell(change):
        spot = None  # Every line is slower, and none is to blame.
    phases_ms = _phases_as_reported(rank, change)
    evidence = f"That was {duration(change.into_the_run_s)} into the run. {_growth(phases_ms)}"
    if change.is_collecting:
        evidence += ", in garbage collection"
    elif spot and spot.where:
        evidence += f", most of all at {place(spot, spot.where)}"
        if change.is_blocked:
            evidence += ", which is blocked"
    alongside = "; ".join(_what_else_changed(change))
    if alongside:
        evidence += f". At the same time, {alongside}"

    grown = max(phases_ms, key=lambda name: phases_ms[name].rise)
    lost_ms = change.lost_ms
    urgency: Severity | None = None
    if change.last_step is None:  # However late it came, every step to come pays for it.
        urgency = "warning"
    return Claim(
        SLOWING_DOWN,
        _headline(change),
        f"{evidence}.",
        (Fix(_advice(change, grown)),),
        cause="sudden",
        where=line_of(spot),
        lost_ms=lost_ms,
        gain=Gain(
            lost_ms,
            (1 - GAIN_TOLERANCE) * lost_ms,
            min(
                (1 + GAIN_TOLERANCE) * lost_ms, rank.step.ms - change.step_ms.before / NOISE_FACTOR
            ),
            frees_the_loader=grown == "input",
        ),
        explains={
            Bucket(name): max(shift.rise, 0) * change.slow_share
            for name, shift in phases_ms.items()
        },
        urgency=urgency,
    )


def _phases_as_reported(rank: RankFacts, change: SuddenChange) -> dict[str, Shift]:
    """Return the phases, with the growth in input if it is in code that makes batches by hand."""
    phases_ms = dict(change.phases_ms)
    batches = rank.hand_made_batches
    if batches and change.spot and change.spot.where in batches.lines and change.phase != "input":
        phases_ms["input"] = phases_ms.pop(change.phase)
    return phases_ms


def _headline(change: SuddenChange) -> str:
    before = milliseconds(change.step_ms.before)
    after = milliseconds(change.step_ms.after)
    if change.last_step is None:
        return f"at step {change.first_step:,}, steps went from {before} to {after}."
    return (
        f"from step {change.first_step:,} to {change.last_step:,}, steps went from {before} to "
        f"{after}, and then recovered."
    )


def _growth(phases_ms: dict[str, Shift]) -> str:
    least_ms = MIN_NAMED_PHASE_SHARE * sum(shift.rise for shift in phases_ms.values())
    largest, *others = sorted(phases_ms, key=lambda name: -phases_ms[name].rise)

    def from_to(phase: str) -> str:
        shift = phases_ms[phase]
        return f"from {milliseconds(shift.before)} to {milliseconds(shift.after)}"

    text = f"{phase_label(largest).capitalize()} grew {from_to(largest)}"
    second = others[0]
    if phases_ms[second].rise >= least_ms:
        text += f" (and {phase_label(second)} {from_to(second)})"
    return text


def _clock_fell(change: SuddenChange) -> bool:
    """Return whether the GPU's clock is a cause. It also falls when the GPU is left idle."""
    clock = change.gpu_clock_mhz
    return bool(clock and clock.factor <= MAX_CLOCK_FACTOR and change.phase in MODEL_PHASES)


def _swaps(change: SuddenChange) -> bool:
    swap = change.swap_bytes_per_s
    return bool(swap and swap.rise >= MIN_SWAP_RISE_BYTES_PER_S)


def _what_else_changed(change: SuddenChange) -> Iterator[str]:
    wait = change.core_wait_share
    if wait and wait.rise >= MIN_CORE_WAIT_RISE:
        yield f"the wait for a core went from {wait.before:.0%} of the time to {wait.after:.0%}"
    clock = change.gpu_clock_mhz
    if clock and _clock_fell(change):
        yield f"the GPU's clock fell from {clock.before:,.0f} MHz to {clock.after:,.0f} MHz"
    swap = change.swap_bytes_per_s
    if swap and _swaps(change):
        yield f"the machine began to read {size(swap.after)} a second from swap"
    disk = change.disk_bytes_per_s
    if disk and disk.rise >= MIN_DISK_RISE_BYTES_PER_S and disk.factor >= NOISE_FACTOR:
        yield f"disk reads rose from {size(disk.before)} a second to {size(disk.after)}"
    if change.work_growth > 1:
        yield f"the inputs grew {change.work_growth:.1f}x, which explains only a part"


def _advice(change: SuddenChange, phase: str) -> str:
    if _swaps(change):
        return "Free some memory, or find what took it: the machine ran out at that point."
    if _waits_for_cores(change):
        return "Find what began to use the cores then, and move it or give the job its own cores."
    if _clock_fell(change):
        return "Check the GPU's cooling and power limit: nvidia-smi -q -d PERFORMANCE."
    if change.is_collecting:
        return "Find what began to make or keep many objects then, and call gc.freeze() after it."
    if phase == "input" and change.is_blocked:
        return (
            "Check the storage that is read from that step on: a slower shard or mount, a cache "
            "that no longer holds the data, or a rate limit. Copy the data to a local disk."
        )
    if phase == "input":
        return "Look at how the samples or their transforms differ from that step on."
    if phase == "collective":
        return "Check the other ranks and the network at that time."
    if phase in MODEL_PHASES:
        return (
            "Look at what changes at that step: a setting, a hook, or another job on the same "
            "hardware. If the model is meant to do more, as with unfrozen layers, nothing is wrong."
        )
    return "Look at what that code begins to do at that step, or what it begins to wait for."
