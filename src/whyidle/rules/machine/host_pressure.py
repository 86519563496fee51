"""HOST_PRESSURE: the host swaps, waits for a disk, or runs out of shared memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.machine.log_facts import LogFacts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.series import during, max_of, mean_of
from whyidle.model.arrays import Mask
from whyidle.model.claims import Claim, Fix, Source
from whyidle.model.kinds import HOST_PRESSURE, INPUT_BOUND
from whyidle.model.readings import Series
from whyidle.model.run import Run
from whyidle.rules.earlier import Earlier
from whyidle.rules.input.loader_terms import option_name
from whyidle.rules.machine.utilization import gpu_lacks_work
from whyidle.units import size

# An idle machine reads a few pages back now and then. This much is a working set that does not fit.
MIN_SWAP_IN_BYTES_PER_S = 1 << 20
# Where a log has only what is in swap. A policy: more than idle services' pages, pushed out once.
MIN_SWAP_GROWTH_BYTES = 256 << 20
FULL_RAM_SHARE = 0.9
MIN_IO_WAIT_PCT = 20
# Among many cores, a few workers that wait for a disk hardly show as I/O wait.
MIN_BLOCKED_PROCESSES = 1
FULL_SHM_SHARE = 0.8
# Docker's default is 64 MiB. So small a /dev/shm can fill between two readings.
SMALL_SHM_BYTES = 256 << 20


def host_pressure(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise HOST_PRESSURE from the launcher's readings of the host, or from a vmstat log."""
    node = facts.node
    if node and node.host:
        if facts.judged_rank:
            in_steady_state = during(node.host, facts.judged_rank.window)
            if in_steady_state is not None:
                yield from _swapping(node.host, in_steady_state, Source.RUN, facts.rank)
            if earlier.has(INPUT_BOUND):
                yield from _waiting_for_a_disk(node.host, in_steady_state, Source.RUN)
        yield from _full_shared_memory(node, node.host, facts.rank)
    if facts.log and facts.log.host:
        yield from _in_a_log(facts.log, facts.log.host)


def _in_a_log(log: LogFacts, host: Series) -> Iterator[Claim]:
    judged = during(host, log.window)
    yield from _swapping(host, judged, Source.LOG, None)
    if gpu_lacks_work(log) or not log.healths:
        yield from _filling_swap(host, judged)
        yield from _waiting_for_a_disk(host, judged, Source.LOG)


def _filling_swap(host: Series, judged: Mask | None) -> Iterator[Claim]:
    """Go by the swap in use, since tegrastats does not say how much is read back."""
    swap_bytes = host.column("swap_used_bytes")
    is_full = host.column("ram_used_bytes") >= FULL_RAM_SHARE * host.column("ram_total_bytes")
    if judged is not None:
        is_full &= judged
    swap_bytes = swap_bytes[is_full & ~np.isnan(swap_bytes)]
    growth_bytes = (swap_bytes - np.minimum.accumulate(swap_bytes)).max(initial=0)
    if growth_bytes >= MIN_SWAP_GROWTH_BYTES:
        yield Claim(
            HOST_PRESSURE,
            "the machine is swapping.",
            f"Its RAM, which the GPU shares, is full, and {size(growth_bytes)} more went to swap.",
            (Fix("Use a smaller batch or model, or fewer loader workers."),),
            cause="swap",
            source=Source.LOG,
        )


def _swapping(
    host: Series, judged: Mask | None, source: Source, rank: RankFacts | None
) -> Iterator[Claim]:
    bytes_per_s = mean_of(host, "swap_in_bytes_per_s", judged) or 0
    if bytes_per_s >= MIN_SWAP_IN_BYTES_PER_S:
        prefetch = option_name(rank, "prefetch_factor")
        fix = f"Use fewer workers, a lower {prefetch} or a smaller cache, or get more RAM."
        yield Claim(
            HOST_PRESSURE,
            "the machine is swapping.",
            f"It reads {size(bytes_per_s)} a second back from swap.",
            (Fix(fix),),
            cause="swap",
            source=source,
        )


def _waiting_for_a_disk(host: Series, judged: Mask | None, source: Source) -> Iterator[Claim]:
    io_wait_pct = mean_of(host, "io_wait_pct", judged) or 0
    # Only vmstat counts processes.
    blocked = mean_of(host, "blocked", judged) or 0
    runnable = mean_of(host, "runnable", judged) or 0
    many_are_blocked = blocked >= max(MIN_BLOCKED_PROCESSES, runnable / 2)
    if io_wait_pct < MIN_IO_WAIT_PCT and not many_are_blocked:
        return
    evidence = f"I/O wait is {io_wait_pct:.0f}% of CPU time"
    if many_are_blocked:
        evidence += f", with {blocked:.1f} processes blocked"
    bytes_per_s = mean_of(host, "disk_read_bytes_per_s", judged)
    if bytes_per_s:
        evidence += f", at {size(bytes_per_s)} read a second"
    yield Claim(
        HOST_PRESSURE,
        "the cores sit waiting for a disk.",
        f"{evidence}.",
        (Fix("Copy the data to a local SSD, or pack it so that it is read in order."),),
        cause="io_wait",
        source=source,
        limit="storage",
    )


def _full_shared_memory(node: Run, host: Series, rank: RankFacts | None) -> Iterator[Claim]:
    used_bytes = max_of(host, "shm_used_bytes")
    total_bytes = max_of(host, "shm_total_bytes")
    loaders = (loader for process in node.processes for loader in process.loaders.values())
    if used_bytes is None or not total_bytes or not any(loader.workers for loader in loaders):
        return
    if used_bytes >= FULL_SHM_SHARE * total_bytes:
        headline = "shared memory is nearly full."
    elif total_bytes <= SMALL_SHM_BYTES and node.status == "failed":
        headline = "shared memory may have run out."
    else:
        return
    options = " and ".join(option_name(rank, name) for name in ("num_workers", "prefetch_factor"))
    yield Claim(
        HOST_PRESSURE,
        headline,
        f"Workers hand batches over in /dev/shm. It holds {size(total_bytes)}, and "
        f"{size(used_bytes)} was seen in use. When it is full they hang or die.",
        (Fix(f"Enlarge it (docker run --shm-size=8g), or lower {options}."),),
        cause="shm",
    )
