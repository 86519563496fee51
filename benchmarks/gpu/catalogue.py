"""The jobs that `make gpu` diagnoses, and what is known of each before it runs."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    steps: int  # Those that are timed. The profiled ones follow.
    # The right verdicts on an H100. With none, the live verdict must be the trace's.
    verdicts: tuple[str, ...] = ()
    limit_s: float = 45
    ranks: int = 1
    is_simulated: bool = False  # In a rehearsal. The others run on the CPU.
    holds_in_a_rehearsal: bool = False  # Its verdict does.
    script: str = "jobs.py"
    cards: int = 1
    failing_hooks: tuple[str, ...] = ()  # What cannot be measured in it.


def shape(verdict: str, **others: Any) -> Job:
    """Return a job of `shapes.py`, whose verdict holds on the simulator as on any GPU."""
    return Job(30, (verdict,), 30, 1, True, True, "shapes.py", **others)


JOBS = {
    "resnet50-0-workers": Job(16, ("INPUT_BOUND",), 60, holds_in_a_rehearsal=True),
    "resnet50-8-workers": Job(80),
    "transformer-bf16": Job(80, ("COMPUTE_BOUND",)),
    "launch-bound": Job(600, ("LAUNCH_BOUND",), is_simulated=True, holds_in_a_rehearsal=True),
    "item-in-a-loop": Job(100, ("SYNC_BOUND", "RESIDUAL_HEAVY"), is_simulated=True),
    "fp16-grad-scaler": Job(80, ("COMPUTE_BOUND",)),
    "cuda-graphs": Job(400, limit_s=90),
    "two-ranks": Job(40, ("INPUT_STRAGGLER",), 60, ranks=2, holds_in_a_rehearsal=True),
    "item-in-a-hook": shape("COMPUTE_BOUND"),
    "synchronize-in-a-hook": shape("COMPUTE_BOUND"),
    "logging-in-a-hook": shape("SYNC_BOUND"),
    "grad-scaler-sync": shape("SYNC_BOUND"),
    "optimizer-on-the-cpu": shape("OPTIMIZER_BOUND"),
    "encoder-on-another-card": shape("COMPUTE_BOUND", cards=2),
    "pluggable-allocator": shape("COMPUTE_BOUND", failing_hooks=("device memory",)),
}
REHEARSED_STEPS = 12
PROFILED_STEPS = 8  # One settles, five are recorded, and the trace is saved in the next.
