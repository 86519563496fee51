"""How to send less, or less often, with what each framework offers and the job does not use."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from whyidle.analysis.frameworks import DEEPSPEED, FSDP1, FSDP2, Framework
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.ranks.traffic import Traffic
from whyidle.journal import marks
from whyidle.model.claims import Fix
from whyidle.model.process import Collective
from whyidle.rules.frameworks.precision import has_bf16, precision_setting

MAX_WAYS = 3
# With this many backward passes for each update, a job accumulates gradients.
MIN_ACCUMULATED_PASSES = 1.5

_DDP_OPERATIONS = (marks.DDP_GRADIENTS, marks.DDP_HOOK)
_SHARDING_OPERATIONS = (marks.FSDP_GATHER, marks.FSDP_REDUCE, marks.ZERO_GATHER, marks.ZERO_REDUCE)
_LARGER_BATCH = "a larger batch on each rank"
_LARGER_MICRO_BATCH = 'a larger "train_micro_batch_size_per_gpu"'


class Advice(NamedTuple):
    """What to do about one process group's traffic."""

    send_less: str  # It follows a colon.
    fewer_calls: Fix  # For messages that are too small for bandwidth to matter.


_FOR_OTHER_CALLS = Advice(
    f"smaller or 16-bit tensors, or {_LARGER_BATCH}.",
    Fix(
        "Make fewer of them: stack values into one tensor, reduce metrics only when they are "
        "logged, and drop barriers."
    ),
)


def advice_on(traffic: list[Traffic], rank: RankFacts | None, spans_hosts: bool) -> Advice:
    """Return the advice for whoever makes most of the traffic. A trace has no `rank`."""

    def is_most(is_theirs: Callable[[Collective], bool]) -> bool:
        their_ms = sum(each.communication_ms for each in traffic if is_theirs(each.collective))
        return their_ms >= sum(each.communication_ms for each in traffic) / 2

    if is_most(lambda call: call.operation in _DDP_OPERATIONS):
        accumulation = _ddp_accumulation(rank)
        has_a_hook = any(each.collective.operation == marks.DDP_HOOK for each in traffic)
        return Advice(
            _listed([*_ddp_compression(rank, has_a_hook), accumulation]),
            Fix(f"Do more work between them: a larger batch, or {accumulation}."),
        )
    if rank is None or rank.sharding is None:
        return _FOR_OTHER_CALLS
    framework = rank.sharding
    in_updates = _in_deepspeed_s_updates(rank, framework)
    if not is_most(lambda call: call.operation in _SHARDING_OPERATIONS or call in in_updates):
        return _FOR_OTHER_CALLS
    if framework.title == DEEPSPEED:
        ways = _listed(list(_under_deepspeed(rank, framework, spans_hosts)))
        return Advice(f"in DeepSpeed's config, {ways}", _fewer_calls(framework))
    return Advice(_listed(list(_under_fsdp(rank, framework, spans_hosts))), _fewer_calls(framework))


def _listed(ways: list[str]) -> str:
    return f"{', or '.join(ways[:MAX_WAYS])}."


def _fewer_calls(framework: Framework) -> Fix:
    if framework.title == DEEPSPEED and framework.stage == 3:
        return Fix(
            'In DeepSpeed\'s config, raise "stage3_param_persistence_threshold", so that small '
            'weights stay whole, or use "stage": 2.'
        )
    if framework.title == DEEPSPEED:
        return Fix(
            f"Do more work between them: in DeepSpeed's config, {_LARGER_MICRO_BATCH}. If there "
            'are many for each backward, raise "reduce_bucket_size".'
        )
    if not framework.overlaps:  # There is only one unit.
        return Fix(f"Do more work between them: {_LARGER_BATCH}.")
    if framework.title == FSDP1:
        return Fix(f"Have auto_wrap_policy make fewer and larger units, or use {_LARGER_BATCH}.")
    return Fix(f"Call fully_shard on fewer and larger modules, or use {_LARGER_BATCH}.")


def _in_deepspeed_s_updates(rank: RankFacts, framework: Framework) -> list[Collective | None]:
    """Return the plain collectives with which DeepSpeed shares norms and overflow flags."""
    if framework.title != DEEPSPEED:
        return []
    timeline = rank.sampled.table.timeline
    keys = timeline.key[timeline.begins(marks.COLLECTIVE) & (timeline.activity == marks.OPTIMIZER)]
    return [rank.process.collectives.get(key) for key in np.unique(keys)]


def _accumulates(rank: RankFacts) -> bool:
    table = rank.sampled.table
    passes = table.count(table.timeline.begins(marks.BACKWARD))
    return passes >= MIN_ACCUMULATED_PASSES * table.timed_count


def _ddp_accumulation(rank: RankFacts | None) -> str:
    if rank and _accumulates(rank):
        return "more micro-batches under no_sync()"
    return "accumulation under no_sync()"


def _ddp_compression(rank: RankFacts | None, has_a_hook: bool) -> Iterator[str]:
    float32_share = None
    if rank:
        float32_share = rank.process.settings.float32_share
    if has_a_hook or (float32_share is not None and float32_share < 0.5):
        return  # DDP takes only one hook, and 16-bit weights have 16-bit gradients.
    if rank is None or has_bf16(rank.process):
        yield "bf16 gradients (a compression hook)"
    else:
        yield "fp16 gradients (a compression hook)"


def _under_fsdp(rank: RankFacts, framework: Framework, spans_hosts: bool) -> Iterator[str]:
    def worded(fsdp1: str, fsdp2: str) -> str:
        return {FSDP1: fsdp1, FSDP2: fsdp2}[framework.title]

    if not framework.overlaps:
        units = worded("an auto_wrap_policy", "fully_shard on each block")
        yield f"{units}, so that exchanges overlap the work"
    if not framework.has_low_precision:
        yield precision_setting(framework, rank.process)
    elif not framework.reduces_in_low_precision:
        policy = worded("MixedPrecision", "MixedPrecisionPolicy")
        yield f"reduce_dtype=torch.{framework.dtype} in the {policy}"
    if spans_hosts and framework.stage and not framework.is_hybrid:
        hybrid = worded("ShardingStrategy.HYBRID_SHARD", "a 2-D mesh that shards within each node")
        yield f"{hybrid} if the model fits on a node"
    if framework.stage == 3 and framework.overlaps and not framework.is_hybrid:
        gather_once = worded("ShardingStrategy.SHARD_GRAD_OP", "reshard_after_forward=False")
        yield f"{gather_once} if the whole weights fit"
    yield _LARGER_BATCH


def _under_deepspeed(rank: RankFacts, framework: Framework, spans_hosts: bool) -> Iterator[str]:
    # Stage 1 can overlap only its last micro-batch, and a CPU has no second stream.
    if framework.stage >= 2 and not framework.overlaps and rank.process.device:
        yield '"overlap_comm": true'
    if not framework.has_low_precision:
        yield precision_setting(framework, rank.process)
    elif not framework.reduces_in_low_precision:
        yield 'a 16-bit "communication_data_type"'
    if framework.stage == 3:
        yield '"stage": 2 if the whole weights fit'
        if spans_hosts and not framework.is_hybrid:
            yield '"zero_hpz_partition_size" set to the GPUs in a node'
    elif framework.stage == 2 and _accumulates(rank):
        yield '"stage": 1, which reduces once for each update, if the whole gradients fit'
    elif framework.stage < 2:
        yield 'a higher "gradient_accumulation_steps"'
    yield _LARGER_MICRO_BATCH
