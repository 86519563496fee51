"""Switches that are set the slow way. Each is raised only where the job shows that it matters."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.frameworks import DEEPSPEED
from whyidle.analysis.model.memory import measure_memory
from whyidle.analysis.model.operator_kinds import KINDS_WITH_FLOPS
from whyidle.analysis.model.profile import ModelProfile
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import max_of
from whyidle.analysis.stacks import classify
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.changes import ANOMALY
from whyidle.journal import marks
from whyidle.model import kinds
from whyidle.model.claims import Basis, Bucket, Claim, Fix, Gain, Source
from whyidle.model.kinds import Role
from whyidle.model.summary import Severity
from whyidle.rules.earlier import Earlier
from whyidle.rules.frameworks.precision import BF16_SINCE, use_low_precision
from whyidle.rules.machine.utilization import MODERATE_PCT
from whyidle.rules.wording import at, of_the_step, of_the_traced_step, sentence
from whyidle.units import flops_text, size

# The compute capability of Volta, the first with tensor cores.
TENSOR_CORES_SINCE = 7
# Matrix products in 16 bits are several times faster, and the rest of a model is not.
MAX_PRECISION_GAIN_SHARE = 2 / 3
# Cards' peaks in 16 bits are 2 to 16 times those in float32, and products reach about 8 times.
MAX_PRODUCTS_GAIN_SHARE = 7 / 8
# With more of the model's time in calls that were not counted, the settings tell more.
MAX_UNSEEN_SHARE = 0.2
# Of the step. With less in float32 products, tensor cores would gain little.
MIN_PRODUCTS_SHARE = 0.3
MAX_AUTOTUNE_GAIN_SHARE = 0.2
# A job whose tensors peak under this share of the GPU's memory can double its batch.
SMALL_BATCH_MEMORY_SHARE = 0.3

_USE_BF16 = 'Run forward under torch.autocast("cuda", dtype=torch.bfloat16)'


def anomaly_detection(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise DEBUG_MODE when most backward passes run under autograd's anomaly detection."""
    rank = facts.rank
    if rank is None or not _is_checking_for_anomalies(rank):
        return
    samples = rank.sampled.samples
    recording_us = samples.own_us[samples.where(classify.captures_a_traceback)].sum()
    recording_ms = rank.sampled.table.per_step_ms(recording_us)
    # Samples miss what is done in C++. Left alone, forward is about half of backward.
    excess_ms = rank.phase_ms("forward") - rank.phase_ms("backward") / 2
    likely_ms = min(max(excess_ms, recording_ms), 2 * recording_ms)
    # Backward checks each result for NaN, which can take most of it, and syncs on a device.
    checks_ms = rank.phase_ms("backward")
    explains = {}
    urgency: Severity | None = None
    if rank.overlap:
        checks_ms = rank.overlap.starved_ms
        explains[Bucket.LAUNCHES] = checks_ms
        urgency = "warning"
    where = rank.process.settings.anomaly_switch
    share = min(rank.step.share(recording_ms), 1)
    yield Claim(
        kinds.DEBUG_MODE,
        f"{share:.0%} of each step or more goes to anomaly detection.",
        f"Recording a traceback for each operator takes {of_the_step(rank, recording_ms)}. "
        "Checking each gradient for NaN comes on top.",
        (Fix(f"Turn off autograd's anomaly detection{at(where)}.", {ANOMALY: False}),),
        cause="anomaly_detection",
        where=where,
        lost_ms=recording_ms,
        gain=Gain(likely_ms, recording_ms, min(likely_ms + checks_ms, rank.steady.model_ms)),
        explains=explains,
        urgency=urgency,
    )


def _is_checking_for_anomalies(rank: RankFacts) -> bool:
    table = rank.sampled.table
    backward = table.timeline.begins(marks.BACKWARD) & table.in_steady
    checked = backward & table.timeline.has(marks.ANOMALY_MODE)
    return bool(np.count_nonzero(checked) * 2 > np.count_nonzero(backward))


def launch_blocking(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise DEBUG_MODE when CUDA_LAUNCH_BLOCKING is set for a job on a device."""
    rank = facts.rank
    if rank is None or not rank.process.settings.launch_blocking or rank.overlap is None:
        return
    yield Claim(
        kinds.DEBUG_MODE,
        "the host waits for every kernel.",
        "CUDA_LAUNCH_BLOCKING=1 is set, so nothing that the host does overlaps the GPU's work.",
        (Fix("Unset CUDA_LAUNCH_BLOCKING."),),
        cause="launch_blocking",
        # The host's work, the kernels and the wake-ups now take turns. The longest would remain.
        gain=Gain(rank.step.ms * 2 / 3),
        basis=Basis.BOUNDED,
        explains={Bucket.LAUNCHES: rank.overlap.starved_ms},
    )


def _kernels_set_the_pace(rank: RankFacts) -> bool:
    if rank.overlap is None:
        return False
    busy_ms = rank.steady.model_ms - rank.overlap.starved_ms - rank.overlap.unclear_ms
    return rank.step.share(busy_ms) >= 0.5


def full_precision(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise FULL_PRECISION when a GPU that has tensor cores spends its time on float32."""
    profile = None
    dtype = None
    if facts.model:
        profile = facts.model.profile
        dtype = facts.model.dtype
    if dtype not in (None, "float32"):
        return
    if dtype is None or (profile and profile.unseen_share > MAX_UNSEEN_SHARE):
        profile = None
    if facts.rank:
        yield from _float32_settings(facts.rank, profile)
    if facts.trace and facts.trace.device and facts.trace.defect is None:
        yield from _float32_kernels(facts.trace.device)


def _float32_settings(rank: RankFacts, profile: ModelProfile | None) -> Iterator[Claim]:
    settings = rank.process.settings
    capability = rank.process.compute_capability or 0
    if capability < TENSOR_CORES_SINCE or not _kernels_set_the_pace(rank):
        return
    if rank.has_mixed_precision or settings.tf32:
        return
    seen = "Its kernels set the pace, the weights are float32"
    gain_ms = MAX_PRECISION_GAIN_SHARE * rank.steady.model_ms
    share, flops = _float32_products(profile)
    # A run only estimates each product's time, so a small share does not overrule the weights.
    if share >= MIN_PRODUCTS_SHARE:
        seen = f"Float32 products take {share:.0%} of the step"
        if flops:
            seen += f", for {flops_text(flops)}"
        products_ms = share * rank.step.ms
        rest_ms = max(rank.phase_ms("forward") + rank.phase_ms("backward") - products_ms, 0)
        gain_ms = MAX_PRODUCTS_GAIN_SHARE * products_ms + rest_ms / 2  # It moves half the bytes.
    elif rank.sharding is None and (settings.float32_share or 0) < 0.9:
        return
    unseen = "neither autocast nor TF32 was seen."
    fix = _precision_fix(capability)
    if settings.convolutional and capability >= BF16_SINCE:
        unseen = "autocast was not seen. Only convolutions get TF32 by default."
        fix = Fix(f"{_USE_BF16}.")
    if rank.sharding:
        fix = Fix(sentence(use_low_precision(rank.sharding, rank.process)))
    yield Claim(
        kinds.FULL_PRECISION,
        "the GPU does its matrix products in float32.",
        f"{seen}, and {unseen}",
        (fix,),
        gain=Gain(gain_ms),
        basis=Basis.BOUNDED,
    )


def _float32_products(profile: ModelProfile | None) -> tuple[float, float]:
    """Return their share of the step, and their FLOPs."""
    if profile is None:
        return 0.0, 0.0
    products = [each for each in profile.operators if each.kind in KINDS_WITH_FLOPS]
    products = [each for each in products if each.dtype == "float32"]
    share = min(profile.baseline.share(sum(each.ms for each in products)), 1)
    return share, sum(each.flops or 0 for each in products)


def _float32_kernels(device: DeviceTotals) -> Iterator[Claim]:
    capability = device.card.compute_capability or 0
    has_tensor_cores = capability >= TENSOR_CORES_SINCE and "AMD" not in (device.card.name or "")
    products_us = device.work.other_products_us
    if has_tensor_cores and products_us >= MIN_PRODUCTS_SHARE * device.judged_us:
        yield Claim(
            kinds.FULL_PRECISION,
            "the GPU's matrix products use no tensor cores.",
            f"Going by their names, such kernels take {of_the_traced_step(device, products_us)}.",
            (_precision_fix(capability),),
            source=Source.TRACE,
        )


def _precision_fix(compute_capability: int) -> Fix:
    if compute_capability < BF16_SINCE:
        return Fix('Run forward under torch.autocast("cuda"), with a GradScaler.')
    return Fix(f'{_USE_BF16}, or call torch.set_float32_matmul_precision("high").')


def cudnn_benchmark_off(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Suggest cudnn.benchmark for a convolutional model whose input shapes are fixed."""
    rank = facts.rank
    if rank is None or not rank.process.compute_capability:
        return
    settings = rank.process.settings
    if settings.cudnn_benchmark or not settings.convolutional:
        return
    if rank.shapes.count and not rank.shapes.are_varied and _kernels_set_the_pace(rank):
        yield Claim(
            kinds.CUDNN_BENCHMARK,
            "cuDNN may have faster kernels for these shapes.",
            "The model has convolutions, its input shapes are fixed, and cudnn.benchmark is off.",
            (Fix("Set torch.backends.cudnn.benchmark = True.", {"cudnn_benchmark": True}),),
            cause="off",
            gain=Gain(MAX_AUTOTUNE_GAIN_SHARE * rank.steady.model_ms),
            basis=Basis.BOUNDED,
            role=Role.TIP,
        )


def small_batch(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Suggest a larger batch to a GPU that is short of work and has memory to spare."""
    rank = facts.rank
    if rank is None or rank.process.usage is None:
        return
    peak_bytes = max_of(rank.process.usage, "device_peak_bytes")
    total_bytes = rank.process.device_total_bytes
    if not peak_bytes or not total_bytes or peak_bytes > SMALL_BATCH_MEMORY_SHARE * total_bytes:
        return
    util_pct = rank.gpu_util_pct
    is_underused = util_pct is not None and util_pct <= MODERATE_PCT and not earlier.findings
    if is_underused or earlier.has(kinds.LAUNCH_BOUND):
        fix = (
            "Double the batch for as long as samples per second rise, and retune the learning rate."
        )
        if rank.sharding and rank.sharding.title == DEEPSPEED:
            fix += ' Keep "train_micro_batch_size_per_gpu" equal to it.'
        memory = measure_memory(rank)
        if memory and memory.parts["largest_batch"]:
            fix += f" It is {memory.parts['batch']:,} now, and up to "
            fix += f"{memory.parts['largest_batch']:,} should fit."
        yield Claim(
            kinds.SMALL_BATCH,
            "the GPU has room for a larger batch.",
            f"It is short of work, and tensors peaked at {size(peak_bytes)} of "
            f"{size(total_bytes)}.",
            (Fix(fix),),
        )
