"""Phrases that several topics use."""

from __future__ import annotations

from whyidle.analysis.attached.rank import AttachedRank
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.stacks.hotspots import Hotspot
from whyidle.analysis.traces.blame import Blame
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.journal import marks
from whyidle.model.process import Collective
from whyidle.units import count, microseconds, milliseconds

_COLLECTIVE_NAMES = {
    marks.DDP_GRADIENTS: "DDP's gradient all-reduce",
    marks.DDP_BUFFERS: "DDP's buffer broadcast",
    marks.DDP_HOOK: "DDP's comm hook",
    marks.DDP_SET_UP: "DDP's set-up",
    marks.FSDP_GATHER: "FSDP's all-gather",
    marks.FSDP_REDUCE: "FSDP's reduce-scatter",
    marks.ZERO_GATHER: "DeepSpeed's all-gather of weights",
    marks.ZERO_REDUCE: "DeepSpeed's gradient reduction",
    marks.WAIT_FOR_WORK: "a collective",
}

LOG_FOR_LONGER = (
    "Log a minute or more while the job runs: nvidia-smi --query-gpu=timestamp,index,"
    "utilization.gpu,memory.used,memory.total,power.draw,power.limit --format=csv -l 1"
)
PROFILE_AGAIN = (
    "Record several steps after warm-up: `whyidle run --profile`, or "
    "torch.profiler.schedule(wait=10, warmup=2, active=5)."
)
WHY_UNRECORDED = (
    "Work had been launched, or the host was waiting for the GPU, yet none is on record. Kernels "
    "inside CUDA graphs, a full profiler buffer and another process on the GPU all look like this."
)


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def at(where: str | None) -> str:
    if where:
        return f" at {where}"
    return ""


def place(spot: Hotspot | None, unknown: str) -> str:
    """Return a line and its function, such as "data.py:88 random_warp"."""
    if spot is None:
        return unknown
    return " ".join(filter(None, (spot.where, spot.name))) or unknown


def line_of(spot: Hotspot | None) -> str | None:
    if spot is None:
        return None
    return spot.where


def where_batches_come_from(rank: RankFacts) -> str | None:
    if rank.steady.loader:
        return rank.steady.loader.line
    return next((frame.where for frame in rank.process.model_calls), None)


def collective_name(collective: Collective) -> str:
    name = _COLLECTIVE_NAMES.get(collective.operation, collective.operation)
    return name + at(collective.where)


def of_the_step(rank: RankFacts | AttachedRank, time_ms: float) -> str:
    if not rank.step.is_a_step:
        return f"{rank.step.share(time_ms):.0%} of the time"
    return f"{milliseconds(time_ms)} of a {milliseconds(rank.step.ms)} step"


def of_the_traced_step(device: DeviceTotals, total_us: float) -> str:
    """Return a trace's total as a part of each step or, with no steps, of the whole trace."""
    step_count = len(device.steps.step_us)
    if not step_count:
        return f"{microseconds(total_us)} of {microseconds(device.judged_us)}"
    step = microseconds(device.judged_us / step_count)
    return f"{microseconds(total_us / step_count)} of a {step} step"


def per_traced_step(device: DeviceTotals, total: int, noun: str) -> str:
    step_count = len(device.steps.step_us)
    if not step_count:
        return count(total, noun)
    return f"{count(round(total / step_count) or 1, noun)} a step"


def mostly_at_line(blame: Blame) -> str:
    if blame.where:
        return f", mostly in {blame.where} {blame.function}"
    return ""


def mostly_in(blame: Blame) -> str:
    """Return the user's line that a trace blames, or else the operator."""
    if blame.range and not blame.where:
        return f", mostly in {blame.range}"
    return mostly_at_line(blame)
