"""The findings on a trace, and what it cannot show."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.traces.totals import DeviceTotals, TraceTotals
from whyidle.model.summary import Finding, Gap
from whyidle.rules.finding import finding
from whyidle.rules.healthy import MODEL_SHARE
from whyidle.rules.incomplete import incomplete
from whyidle.rules.input import INPUT_SHARE
from whyidle.rules.residual import RESIDUAL_SHARE
from whyidle.rules.settings import TENSOR_CORES_SINCE, precision_fix
from whyidle.rules.traces.losses import each_step, loader_fix, losses, mostly_in, priced
from whyidle.rules.traces.ranks import Compared, straggler
from whyidle.units import microseconds

# With more of a trace missing, what is left may not be typical of the job.
UNRECORDED_SHARE, NOTABLE_SHARE = 0.5, 0.05
# What follows start-up must hold this many kernels, or outlast it, to be judged.
FEWEST_KERNELS = 100
PRODUCTS_SHARE = 0.3
TAIL_SHARE = 0.5

RECORD_AGAIN = (
    "Record several steps after warm-up: `whyidle run --profile`, or "
    "torch.profiler.schedule(wait=10, warmup=2, active=5)."
)
_UNRECORDED = (
    "Work had been launched, or the host was waiting for the GPU, yet none is on record. Kernels "
    "inside CUDA graphs, a full profiler buffer and another process on the GPU all look like this."
)


def findings_on(
    device: DeviceTotals, stats: TraceTotals, compared: Compared | None, sees_all_ranks: bool
) -> list[Finding]:
    traced_us = stats.end_us - stats.origin_us
    if stats.is_cut_short and not device.steps.count and device.span_us < traced_us / 2:
        evidence = (
            f"It holds the GPU's work for {microseconds(device.span_us)} of "
            f"{microseconds(traced_us)}, and no whole step."
        )
        return [incomplete("the trace is cut short.", evidence, "Copy or record all of it.")]
    if device.idle_us["unrecorded"] >= UNRECORDED_SHARE * device.window_us > 0:
        share = device.idle_us["unrecorded"] / device.window_us
        headline = f"{share:.0%} of the trace is more likely missing data than idle time."
        fix = (
            "Record again without CUDA graphs, or for fewer steps. `whyidle run` times graphs too."
        )
        return [incomplete(headline, _UNRECORDED, fix)]
    if device.startup_us > device.judged_us and device.work.kernel_count < FEWEST_KERNELS:
        evidence = (
            f"Set-up and the first use of kernels take {microseconds(device.startup_us)}. "
            f"Only {microseconds(device.window_us)} follows."
        )
        return [incomplete("the trace is nearly all start-up.", evidence, RECORD_AGAIN)]
    if device.judged_us < 1 or (len(device.busy) < 2 and device.work.kernel_count < 2):
        evidence = "The GPU ran next to nothing while the profiler was on."
        return [incomplete("too little work to judge.", evidence, RECORD_AGAIN)]
    found = losses(device, sees_all_ranks)
    late = list(straggler(device, compared))
    for each in found if late else ():
        each["rank"] = None if each["kind"] == "COMMUNICATION_BOUND" else device.rank
    # It leads the loss that it stands for, unless all ranks lose more to something else.
    position = sum(
        (each["speedup"] or 1) > (one["speedup"] or 1) and not _explains(one, each)
        for one in late
        for each in found
    )
    found[position:position] = late
    return [*(found or [_healthy(device)]), *_lead_in(device), *_full_precision(device)]


def _explains(late: Finding, found: Finding) -> bool:
    own = {"INPUT": "INPUT_BOUND", "H2D": "H2D_BOUND", "COMPUTE": "LAUNCH_BOUND"}
    is_the_same = own.get(late["kind"].partition("_")[0], "RESIDUAL_HEAVY") == found["kind"]
    return is_the_same and (late["lost_ms_per_step"] or 0) > (found["lost_ms_per_step"] or 0) / 2


def _healthy(device: DeviceTotals) -> Finding:
    share = (device.compute_us + device.idle_us["between_kernels"]) / device.judged_us
    evidence = f"Compute kernels run for {each_step(device, device.compute_us)}."
    if (between_us := device.idle_us["between_kernels"]) >= 0.02 * device.judged_us:
        evidence += f" Going from one to the next takes {between_us / device.judged_us:.0%} more."
    whole = "the time"
    if device.idle_us["unrecorded"] >= NOTABLE_SHARE * device.window_us:
        whole = "the recorded time"
        evidence += f" Another {microseconds(device.idle_us['unrecorded'])} seems to be missing."
    if (lead_us := device.idle_us["lead_in"]) >= NOTABLE_SHARE * device.window_us:
        whole = "the time once the GPU has started"
        evidence += f" Before that, the host works alone for {microseconds(lead_us)}."
    if share >= MODEL_SHARE:
        return finding(
            "COMPUTE_BOUND",
            "info",
            headline=f"the model's own work fills {share:.0%} of {whole}.",
            evidence=evidence,
            fix="To go faster, speed up the top kernels: lower precision, fusion or torch.compile.",
        )
    return finding(
        "BALANCED",
        "info",
        headline="no one cost stands out.",
        evidence=f"{evidence} The rest is spread over several causes.",
        fix="Nothing here is worth much alone. A larger batch spreads the fixed costs of a step.",
    )


def _lead_in(device: DeviceTotals) -> Iterator[Finding]:
    lead_us = device.idle_us["lead_in"]
    if lead_us >= RESIDUAL_SHARE * device.window_us:
        blame = device.blames["lead_in"]
        found = finding(
            "RESIDUAL_HEAVY",
            "info",
            headline=f"the host works for {microseconds(lead_us)} before the GPU starts.",
            evidence=f"That is {lead_us / device.window_us:.0%} of the trace{mostly_in(blame)}. "
            "One step cannot show whether it recurs, or overlaps the step before.",
            fix=RECORD_AGAIN,
            cause="user_code",
            where=blame.where,
        )
        found["speedup_range"] = [1.0, (lead_us + device.judged_us) / device.judged_us]
        yield found


def _full_precision(device: DeviceTotals) -> Iterator[Finding]:
    capability, products_us = device.card.compute_capability or 0, device.work.other_products_us
    is_nvidia = "AMD" not in (device.card.name or "")
    has_tensor_cores = is_nvidia and capability >= TENSOR_CORES_SINCE
    if has_tensor_cores and products_us >= PRODUCTS_SHARE * device.judged_us:
        yield finding(
            "FULL_PRECISION",
            "info",
            headline="the GPU's matrix products use no tensor cores.",
            evidence=f"Going by their names, such kernels take {each_step(device, products_us)}.",
            fix=precision_fix(capability),
        )


def findings_without_a_device(stats: TraceTotals) -> list[Finding]:
    host, is_cut_short = stats.host_alone, stats.is_cut_short
    assert host
    if stats.counts_only or host.launch_count:
        evidence = f"It holds {host.launch_count:,} launches and none of their kernels. "
        fix = "Record again, with no other profiler attached and with access to CUPTI."
        if stats.counts_only:
            evidence += "The profiler was reading hardware counters, which replaces kernel timing."
            fix = "Record again without profiler_metrics in the experimental config."
        elif is_cut_short:
            evidence, fix = f"{evidence}The file is cut short.", "Copy or record the whole trace."
        return [incomplete("the GPU's work was not recorded.", evidence.strip(), fix)]
    found = []
    if host.traced_cuda and stats.cards and not is_cut_short:
        found.append(
            finding(
                "GPU_UNUSED",
                "warning",
                headline="the model runs on the CPU beside an idle GPU.",
                evidence="The profiler was recording CUDA, and nothing was launched or copied.",
                fix="Move the model and batches with .to(device).",
                cause="model_on_cpu",
            )
        )
    steps = host.steps
    input_us, whole_us = steps.phases_us.get("input", 0), float(steps.step_us.sum())
    if input_us >= INPUT_SHARE * whole_us > 0:
        slow = finding(
            "INPUT_BOUND",
            "warning",
            headline="waits for data",
            evidence=f"Loading takes {microseconds(input_us / steps.count)} a step"
            f"{mostly_in(host.loader_blame._replace(range=None))}. The trace holds no GPU "
            "activity; if there was any, it may have hidden some of that.",
            fix=loader_fix(host.loader),
            cause=host.loader.cause,
            where=host.loader_blame.where,
        )
        found.append(priced(slow, input_us, whole_us, steps.count))
    if found:
        return found
    if is_cut_short:
        evidence = "The file is cut short, and the GPU's events come after the host's."
        return [
            incomplete("the trace holds no GPU activity.", evidence, "Copy or record all of it.")
        ]
    evidence = "The job ran on the CPU or another kind of device, or only the CPU was recorded."
    fix = "If it has a GPU, add ProfilerActivity.CUDA. `whyidle run` diagnoses a CPU job too."
    return [incomplete("the trace holds no GPU activity.", evidence, fix)]


def gaps_of(device: DeviceTotals, stats: TraceTotals) -> Iterator[Gap]:
    unrecorded_us = device.idle_us["unrecorded"]
    if unrecorded_us >= NOTABLE_SHARE * device.window_us > 0:
        what = f"{microseconds(unrecorded_us)} that is more likely missing data than idle time"
        yield Gap(what=what, why=f"{_UNRECORDED} It is left out of every share.")
    if device.tail_us >= TAIL_SHARE * device.window_us > 0:
        why = "The GPU's work goes on after the last whole step. The verdict is about the steps."
        yield Gap(what=f"{microseconds(device.tail_us)} after the steps", why=why)
    if not device.steps.count:
        yield Gap(what="steps", why="The trace marks none. Call profiler.step() in each turn.")
    if not stats.has_operators:
        why = "The trace holds no operators or NVTX ranges, so loading counts as other host work."
        yield Gap(what="input wait", why=why)
    if not stats.has_stacks:
        yield Gap(what="lines to blame", why="The trace has no stacks. Pass with_stack=True.")
