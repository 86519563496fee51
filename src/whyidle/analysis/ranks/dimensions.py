"""Sums a rank's traffic by process group, and tells which kind of parallelism each group serves."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from whyidle.analysis.ranks.traffic import Traffic, TrafficTotals
from whyidle.journal import marks
from whyidle.model.process import ProcessGroup
from whyidle.model.summary import Parallelism

# The words in the names of DeviceMesh's dimensions and of Megatron's groups. The first row that
# matches counts, so EXPERT_DATA_PARALLEL_GROUP is data parallelism.
_WORDS: dict[Parallelism, set[str]] = {
    "data": {"dp", "ddp", "fsdp", "efsdp", "hsdp", "data", "replicate", "shard", "batch"},
    "tensor": {"tp", "etp", "tensor"},
    "pipeline": {"pp", "pipeline"},
    "context": {"cp", "context"},
    "expert": {"ep", "expert"},
}
_REDUCTIONS = ("all_reduce", "reduce_scatter")
# A policy. Tensor parallelism reduces about half of its bytes in forward; a metric, next to none.
MIN_FORWARD_REDUCTIONS_SHARE = 0.1
# In a ring, these send their bytes twice.
_ALL_REDUCES = (marks.DDP_GRADIENTS, marks.DDP_HOOK, "all_reduce")


@dataclass(frozen=True)
class Dimension(TrafficTotals):
    """A rank's traffic in one process group, which is one dimension of a mesh. It is per step."""

    group: ProcessGroup

    @property
    def usual_ms(self) -> float | None:
        """Return the time that the dimension's other groups take, if there are any."""
        return sum(traffic.usual_ms or 0 for traffic in self.traffic) or None

    @property
    def bus_bytes_per_s(self) -> float | None:
        """Return the bus bandwidth, as nccl-tests defines it: what a rank sends in a ring.

        Only a trace has the time that overlap hides. Without it, the true rate may be lower.
        """
        time_ms = sum(traffic.transfer_ms or traffic.communication_ms for traffic in self.traffic)
        sent_bytes = sum(map(self._sent_bytes, self.traffic))
        if not time_ms or not sent_bytes:
            return None
        return sent_bytes / time_ms * 1000

    def _sent_bytes(self, traffic: Traffic) -> float:
        operation = traffic.collective.operation
        if operation in marks.POINT_TO_POINT:  # A link carries both directions at once.
            return traffic.size_bytes / 2
        sent_bytes = traffic.size_bytes * (1 - 1 / self.group.size)
        if operation in _ALL_REDUCES:
            return 2 * sent_bytes
        return sent_bytes

    @property
    def parallelism(self) -> Parallelism | None:
        """Return what the group is for, by its calls or its name, or None if neither tells."""
        operations = {traffic.collective.operation for traffic in self.traffic}
        if not operations.isdisjoint(marks.GRADIENT_REDUCTIONS):
            return "data"
        words = re.findall(r"[a-z]+", (self.group.name or "").lower())
        for parallelism, its_words in _WORDS.items():
            if not its_words.isdisjoint(words):
                return parallelism
        # Sharded data parallelism only gathers in forward.
        reduced_bytes = sum(
            traffic.size_bytes
            for traffic in self.traffic
            if traffic.in_forward and traffic.collective.operation in _REDUCTIONS
        )
        if reduced_bytes > MIN_FORWARD_REDUCTIONS_SHARE * self.size_bytes:
            return "tensor"
        return None


def by_dimension(all_traffic: list[Traffic], world_size: int) -> list[Dimension]:
    """Return the dimensions, costliest first. A call with no known group is among all ranks."""
    groups = (traffic.collective.group for traffic in all_traffic)
    world = next((group for group in groups if group and group.size == world_size), None)
    by_group: dict[ProcessGroup, list[Traffic]] = defaultdict(list)
    for traffic in all_traffic:
        group = traffic.collective.group or world or ProcessGroup((range(world_size),))
        by_group[group].append(traffic)
    dimensions = [Dimension(traffic, group) for group, traffic in by_group.items()]
    return sorted(dimensions, key=lambda dimension: -dimension.communication_ms)
