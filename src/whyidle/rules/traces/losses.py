"""What one traced device loses its time to. The thresholds are those of a live run."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.traces.blame import Blame
from whyidle.analysis.traces.totals import DeviceTotals, TracedLoader, TracedSyncs
from whyidle.model.summary import Finding
from whyidle.rules.communication import COMMUNICATION_SHARE
from whyidle.rules.device import H2D_SHARE, HIDES_THE_CODE, STARVED_SHARE, SYNC_SHARE
from whyidle.rules.finding import at, finding
from whyidle.rules.forecast import CRITICAL_SHARE, LEAST_LEFT_SHARE, NARROWEST_RANGE
from whyidle.rules.input import INPUT_SHARE, LESS_WORK
from whyidle.rules.residual import PART_SHARE, RESIDUAL_SHARE, WORDS
from whyidle.units import count, microseconds, number, size

HOST_WORK = ("python", "checkpoint", "logging", "gc", "allocator")


def priced(found: Finding, lost_us: float, whole_us: float, step_count: int) -> Finding:
    share = min(lost_us / whole_us, 1 - LEAST_LEFT_SHARE)
    whole = "each step" if step_count else "the time"
    found["headline"] = f"{share:.0%} of {whole} {found['headline']}."
    found["severity"] = "critical" if share >= CRITICAL_SHARE else "warning"
    found["speedup"] = 1 / (1 - share)
    found["lost_ms_per_step"] = lost_us / 1000 / step_count if step_count else None
    return found


def loss(
    device: DeviceTotals,
    kind: str,
    lost_us: float,
    what: str,
    evidence: str,
    fix: str,
    cause: str | None = None,
    where: str | None = None,
) -> Finding:
    found = finding(
        kind, "warning", headline=what, evidence=evidence, fix=fix, cause=cause, where=where
    )
    return priced(found, lost_us, device.judged_us, len(device.steps.step_us))


def each_step(device: DeviceTotals, time_us: float) -> str:
    step_count = len(device.steps.step_us)
    if not step_count:
        return f"{microseconds(time_us)} of {microseconds(device.judged_us)}"
    step = microseconds(device.judged_us / step_count)
    return f"{microseconds(time_us / step_count)} of a {step} step"


def _how_many(device: DeviceTotals, total: int, noun: str) -> str:
    step_count = len(device.steps.step_us)
    return (
        f"{count(round(total / step_count) or 1, noun)} a step"
        if step_count
        else count(total, noun)
    )


def mostly_in(blame: Blame) -> str:
    inside = f"{blame.where} {blame.function}" if blame.where else blame.range
    return f", mostly in {inside}" if inside else ""


def loader_fix(loader: TracedLoader) -> str:
    less_work = LESS_WORK[loader.cause or "preprocessing"]
    if loader.has_workers:
        return f"If cores are free, raise num_workers. If not, {less_work}."
    return f"Load in workers: DataLoader(num_workers=4, persistent_workers=True). Or {less_work}."


def input_bound(device: DeviceTotals) -> Iterator[Finding]:
    lost_us, loader = device.idle_us["input"], device.loader
    if lost_us < INPUT_SHARE * device.judged_us:
        return
    blame = device.blames["input"]
    evidence = f"The GPU idles for {each_step(device, lost_us)} while a batch is loaded"
    evidence += f"{mostly_in(blame._replace(range=None))}." + {
        True: " The DataLoader's workers do not keep up.",
        False: " The DataLoader has no workers.",
        None: "",
    }.get(loader.has_workers, "")
    fix = loader_fix(loader)
    yield loss(
        device, "INPUT_BOUND", lost_us, "waits for data", evidence, fix, loader.cause, blame.where
    )


def _drains(device: DeviceTotals, stalls: TracedSyncs, noun: str) -> str:
    place = (f" in {stalls.blame.range}" if stalls.blame.range else "") + at(stalls.blame.where)
    return (
        f"The host empties the GPU's queue with {_how_many(device, stalls.count, noun)}"
        f"{place and ', above all'}{place}. The GPU then idles for "
        f"{each_step(device, stalls.idle_us)}."
    )


def sync_bound(device: DeviceTotals) -> Iterator[Finding]:
    syncs, copy_us = device.syncs, device.awaited_download_us
    if syncs.idle_us + copy_us >= SYNC_SHARE * device.judged_us:
        copying = f" Copying back takes {each_step(device, copy_us)}."
        found = loss(
            device,
            "SYNC_BOUND",
            syncs.idle_us + copy_us,
            "goes to syncs",
            _drains(device, syncs, "sync") + (copying if copy_us > 0.2 * syncs.idle_us else ""),
            "Keep values on the GPU, and read them back rarely and all at once.",
            where=syncs.blame.where,
        )
        # Without the syncs, the host still has all its other work to do.
        least = 1 / max(1 - syncs.in_calls_us / device.judged_us, LEAST_LEFT_SHARE)
        if (most := found["speedup"] or 1) > NARROWEST_RANGE * least:
            found["speedup"], found["speedup_range"] = least, [least, most]
        yield found


def h2d_bound(device: DeviceTotals) -> Iterator[Finding]:
    blocking, copy_us = device.blocking_copies, device.exposed_upload_us
    uploads = [copies for copies in device.work.copies if copies["direction"] == "h2d"]
    if not uploads or copy_us + blocking.idle_us < H2D_SHARE * device.judged_us:
        return
    slowest = max(uploads, key=lambda copies: copies["time_us"])
    evidence = f"Copies that no kernel overlaps take {each_step(device, copy_us)}"
    if slowest["bytes"] and slowest["time_us"]:
        rate = number(slowest["bytes"] / slowest["time_us"] / 1000)
        evidence += f", at {size(slowest['bytes'] / slowest['count'])} each and {rate} GB/s"
    evidence, where = f"{evidence}.", device.blames["upload"].where
    if blocking.idle_us > 0.1 * copy_us:
        evidence += (
            f" Waiting for them idles it for {blocking.idle_us / device.judged_us:.0%} more."
        )
    fewer_bytes = "send fewer bytes: copy uint8 and convert on the GPU"
    what = "goes to copying data to the GPU"
    if blocking.idle_us > copy_us:
        what = "goes to blocking copies, and the idle time after them"
        evidence, where = _drains(device, blocking, "blocking call"), blocking.blame.where
    if slowest["pageable"] and blocking.idle_us <= copy_us:
        cause, evidence = "pageable", f"{evidence} The memory is pageable."
        fix = f"Use pin_memory=True with .to(device, non_blocking=True), and {fewer_bytes}."
    elif blocking.count * 2 >= slowest["count"]:
        cause, fix = "blocking", "Pass non_blocking=True, and pin_memory=True to the DataLoader."
    else:
        cause, fix = "bandwidth", f"Copy the next batch on a side stream, or {fewer_bytes}."
    yield loss(device, "H2D_BOUND", copy_us + blocking.idle_us, what, evidence, fix, cause, where)


def launch_bound(device: DeviceTotals) -> Iterator[Finding]:
    lost_us, work = device.idle_us["launching"], device.work
    if lost_us < STARVED_SHARE * device.judged_us or work.median_kernel_us is None:
        return
    blame = device.blames["launching"]
    found = loss(
        device,
        "LAUNCH_BOUND",
        lost_us,
        "is GPU idle time between launches",
        f"It runs {_how_many(device, work.kernel_count, 'kernel')}, of a median "
        f"{microseconds(work.median_kernel_us)}, and idles between them for "
        f"{each_step(device, lost_us)}{mostly_in(blame)}. The profiler slows each launch, so the "
        "job itself loses less.",
        "Give each launch more work: a larger batch, a fused optimizer, whole-tensor operations, "
        'or CUDA graphs: torch.compile(model, mode="reduce-overhead").',
        where=blame.where,
    )
    found["severity"] = "warning"
    yield found


def host_work(device: DeviceTotals) -> Iterator[Finding]:
    idle_us = device.idle_us
    if sum(idle_us[part] for part in HOST_WORK) < RESIDUAL_SHARE * device.judged_us:
        return
    largest = max(HOST_WORK, key=idle_us.__getitem__)
    for part in HOST_WORK:
        if part != largest and idle_us[part] < PART_SHARE * device.judged_us:
            continue
        blame, doing = device.blames[part], "launches nothing"
        cause = {"python": "user_code", "allocator": "empty_cache"}.get(part, part)
        what, fix = WORDS[cause]
        if part == "python":
            what = "goes to other work on the host"
        if part == "allocator":
            doing = "frees and allocates GPU memory"
        if part == "allocator" and device.free_us < 0.1 * idle_us[part]:
            cause, what = "user_code", "goes to allocating memory"
            fix = "Keep shapes fixed, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        evidence = f"The GPU idles for {each_step(device, idle_us[part])} while the host {doing}"
        evidence += f"{mostly_in(blame)}."
        if part == "python" and not blame.where:
            fix = "Find the line with `whyidle run`, or profile with with_stack=True."
        yield loss(device, "RESIDUAL_HEAVY", idle_us[part], what, evidence, fix, cause, blame.where)


def recompiling(device: DeviceTotals) -> Iterator[Finding]:
    lost_us = device.idle_us["compiling"]
    if lost_us >= PART_SHARE * device.judged_us:
        yield loss(
            device,
            "RECOMPILING",
            lost_us,
            "goes to compiling",
            f"After start-up, the GPU idles for {each_step(device, lost_us)} while torch.compile "
            "works.",
            "See what changes with TORCH_LOGS=recompiles. For shapes, pass dynamic=True.",
            where=device.blames["compiling"].where,
        )


def taking_turns(device: DeviceTotals) -> Iterator[Finding]:
    lost_us = device.idle_us["other_gpu"]
    if lost_us >= STARVED_SHARE * device.judged_us:
        yield loss(
            device,
            "GPU_UNUSED",
            lost_us,
            "waits for another GPU of the same process",
            f"GPU {device.index} is held up for {each_step(device, lost_us)} while another works, "
            "as when a model's layers are spread over them.",
            "Keep several micro-batches in flight, or split each layer by tensor parallelism.",
            "taking_turns",
        )


def communication_bound(device: DeviceTotals, sees_all: bool) -> Iterator[Finding]:
    lost_us = device.exposed_communication_us + device.idle_us["collective"]
    if lost_us < COMMUNICATION_SHARE * device.judged_us:
        return
    evidence = f"Collectives that no compute kernel overlaps take {each_step(device, lost_us)}."
    fix = (
        "Send less or less often (gradient accumulation with no_sync(), 16-bit gradients), or "
        "give each GPU a larger batch. Check NCCL's transport with NCCL_DEBUG=INFO."
    )
    if not sees_all:
        evidence += " That includes any wait for a slower rank, which all ranks' traces would show."
    yield loss(device, "COMMUNICATION_BOUND", lost_us, "goes to communication", evidence, fix)


def losses(device: DeviceTotals, sees_all_ranks: bool) -> list[Finding]:
    """Costliest first."""
    rules = input_bound, sync_bound, h2d_bound, launch_bound, host_work, recompiling, taking_turns
    found = [each for rule in rules for each in rule(device)]
    found += communication_bound(device, sees_all_ranks)
    # Of a sync and the code that it exposes, the sync is the easier to fix.
    has_syncs = any(each["kind"] == "SYNC_BOUND" for each in found)
    is_exposed = has_syncs and device.syncs.idle_us > 2 * device.idle_us["sync"]

    def weight(each: Finding) -> float:
        share = 1 - 1 / (each["speedup_range"] or [each["speedup"] or 1])[-1]
        return share * (HIDES_THE_CODE if is_exposed and each["cause"] == "user_code" else 1)

    return sorted(found, key=weight, reverse=True)
