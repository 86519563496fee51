"""Says whether FSDP or DeepSpeed runs the model, and how that is set up."""

from __future__ import annotations

from dataclasses import dataclass, fields

from whyidle.model.process import Process

FSDP1 = "FSDP1"
FSDP2 = "FSDP2"
DEEPSPEED = "DeepSpeed"

FULL_DTYPES = ("float32", "float64")


@dataclass(frozen=True)
class Framework:
    """The settings that decide which advice applies. FSDP's are put in ZeRO's terms."""

    title: str
    stage: int = 0  # What is sharded: from 1 the optimizer's state, 2 gradients, 3 weights.
    dtype: str | None = None  # Of forward and backward.
    reduce_dtype: str | None = None
    overlaps: bool = True  # FSDP has several units, or DeepSpeed has overlap_comm.
    is_hybrid: bool = False  # It gathers weights only within a part of the ranks.
    offloads: bool = False  # The optimizer runs on the CPU.
    builds_the_optimizer: bool = False  # From DeepSpeed's config.

    @property
    def has_low_precision(self) -> bool:
        return self.dtype not in (None, *FULL_DTYPES)

    @property
    def reduces_in_low_precision(self) -> bool:
        return self.reduce_dtype not in (None, *FULL_DTYPES)


def sharding_of(process: Process) -> Framework | None:
    """Return the job's FSDP or DeepSpeed. Of several, it is the one that shards most."""
    names = [field.name for field in fields(Framework)]
    noted = [
        Framework(**{name: note[name] for name in names if name in note})
        for note in process.notes("framework")
    ]
    return max(noted, key=lambda framework: framework.stage, default=None)
