"""The host is the limit: too few cores for what the job runs, swap, slow disks or shared memory."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.arrays import Window, during, max_of, mean_of
from whyidle.analysis.loader.waits import LoaderWaits
from whyidle.analysis.machine.cores import Cores
from whyidle.model.run import Mask, Run, Series
from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, at, finding, place
from whyidle.rules.forecast import Gain, bounded, loss
from whyidle.units import count, size

# The job's own threads must want this many times its cores, so that a neighbour's load on the
# machine is not put down to the job.
OVERSUBSCRIBED = 1.25
CONTENTION_SHARE = 0.20
# With this many workers to a core, fewer would do as well, whatever else is wrong.
WORKERS_PER_CORE = 2
# Workers that mostly sleep, in a job that runs on less of its cores, wait for a neighbour.
OWN_CORES_SHARE = 0.75

SWAP_IN_BYTES_PER_S = 1 << 20
IO_WAIT_PCT = 20
SHM_FULL_SHARE = 0.8
SMALL_SHM_BYTES = 256 << 20


def cpu_contention(seen: Evidence) -> Iterator[Finding]:
    cores = seen.cores
    if cores is None or cores.job_running is None or cores.job_waiting is None:
        return
    wanted = cores.job_running + cores.job_waiting
    if wanted < OVERSUBSCRIBED * cores.usable:
        return
    evidence = f"On average {wanted:.1f} of the job's threads want to run, and"
    threads = (cores.threads or 1) > cores.per_rank + 0.5
    if cores.usable < min(cores.machine, wanted) and not (threads and cores.per_rank >= 2):
        yield from _confined(seen, cores, wanted, evidence)
    elif threads:
        yield from _too_many_threads(seen, cores, evidence)
    elif seen.causes.loading and seen.causes.loading.loader.workers:
        yield from _too_many_workers(seen, cores, seen.causes.loading, evidence)
    elif cores.per_rank < 1 and seen.stats.process.device is None:
        return  # Ranks that share the cores would do the same work on them if they were fewer.
    elif seen.matters(lost_ms := _model_wait_ms(seen, cores.queue_share), CONTENTION_SHARE):
        yield loss(
            seen,
            "CPU_CONTENTION",
            lost_ms,
            "waits for a core",
            evidence=f"{evidence} there are {cores.usable:.3g} cores. No DataLoader's workers "
            "explain it.",
            fix="Start fewer threads and processes beside the trainer, or get more cores.",
            cause="workers",
        )


def _model_wait_ms(seen: Evidence, share: float) -> float:
    """What the training thread's time off its core costs. A device's queue hides some."""
    overlap, phases_ms = seen.causes.overlap, seen.steady.phases_ms
    if overlap is None:
        return share * seen.steady.mean_ms
    idle_ms = overlap.starved_ms + overlap.unclear_ms / 2 + phases_ms["residual"]
    return min(share * seen.steady.mean_ms, idle_ms)


def _confined(seen: Evidence, cores: Cores, wanted: float, evidence: str) -> Iterator[Finding]:
    loading, step_ms = seen.causes.loading, seen.steady.mean_ms
    input_ms = 0.0
    if loading and loading.loader.workers:
        waiting_share = loading.cost.queue_ms / max(loading.cost.ms + loading.cost.queue_ms, 1e-6)
        input_ms = min(loading.waits_ms["making"], waiting_share * step_ms)
    # The same CPU work, spread over as many cores as it wants and the machine has.
    most_ms = step_ms * (1 - cores.usable / min(wanted, cores.machine))
    lost_ms = min(_model_wait_ms(seen, cores.queue_share) + input_ms, most_ms)
    if not seen.matters(lost_ms, CONTENTION_SHARE):
        return
    seen.explained_ms["input"] += min(input_ms, lost_ms)
    for phase in ("input", "residual"):
        seen.explained_ms[phase] += cores.queue_share * seen.unexplained_ms(phase)
    if cores.quota is not None and cores.quota <= cores.usable:
        cause, limit = "quota", "a cgroup quota"
        fix = "Raise the container's CPU limit, or cut workers and threads to fit it."
    else:
        cause, limit = "affinity", "CPU affinity"
        fix = "Lift the pinning (taskset, numactl, OMP_PROC_BIND), or ask for more CPUs per task."
    yield loss(
        seen,
        "CPU_CONTENTION",
        lost_ms,
        "waits for a core",
        evidence=f"{evidence} {limit} allows {cores.usable:.3g} of the machine's "
        f"{cores.machine:.0f} cores.",
        fix=fix,
        cause=cause,
        gain=Gain(lost_ms, least_ms=lost_ms / 2),
        frees_the_loader=True,
    )


def _too_many_threads(seen: Evidence, cores: Cores, evidence: str) -> Iterator[Finding]:
    # Time off the core also holds waits for data and ranks, which are not the pool's doing.
    waits_ms = sum(seen.steady.phases_ms.get(name, 0.0) for name in ("input", "collective"))
    most_ms = _model_wait_ms(seen, cores.off_core_share or 0) - waits_ms
    if not seen.matters(most_ms, CONTENTION_SHARE):
        return
    found = finding(
        "CPU_CONTENTION",
        "warning",
        headline="more threads than cores take turns.",
        evidence=f"{evidence} torch's pool has {cores.threads} threads for {cores.per_rank:.3g} "
        f"cores. The training thread is off its core for {seen.of_the_step(most_ms)}.",
        fix=f"Set OMP_NUM_THREADS={max(int(cores.per_rank), 1)}, or call torch.set_num_threads() "
        "with that.",
        cause="threads",
    )
    yield bounded(seen, found, most_ms)


def _too_many_workers(
    seen: Evidence, cores: Cores, loading: LoaderWaits, evidence: str
) -> Iterator[Finding]:
    workers, lost_ms = loading.loader.workers, _model_wait_ms(seen, cores.queue_share)
    if not loading.cost.is_mostly_cpu and (cores.job_running or 0) < OWN_CORES_SHARE * cores.usable:
        return
    surplus = workers > WORKERS_PER_CORE * cores.per_rank
    # Where the trainer waits for the same workers, that finding already tells the story.
    if not surplus and not seen.matters(lost_ms - loading.waits_ms["making"], CONTENTION_SHARE):
        return
    spot = loading.cost.spots["preprocessing"]
    line = loading.loader.line
    fix = f"Do less work per sample, above all in {place(spot, 'the data set')}, or get more cores."
    if workers > cores.per_rank:
        fix = (
            f"DataLoader(num_workers={max(int(cores.per_rank) - 1, 1)}){at(line)}. Then d{fix[1:]}"
        )
    found = loss(
        seen,
        "CPU_CONTENTION",
        lost_ms,
        "waits for a core that a worker has",
        evidence=f"{evidence} {count(workers, 'worker')} and the trainer share "
        f"{cores.per_rank:.3g} cores.",
        fix=fix,
        cause="workers",
        where=line,
        gain=Gain(lost_ms, least_ms=0),
        frees_the_loader=True,
    )
    if found["severity"] == "info":
        found["severity"] = "warning"
    yield found


def host_pressure(run: Run, window: Window, waits_for_data: bool) -> Iterator[Finding]:
    if run.host is None:
        return
    steadily = during(run.host, window)
    if steadily is not None:
        yield from swapping(run.host, steadily)
    if waits_for_data:
        yield from waiting_for_a_disk(run.host, steadily)
    used, total = max_of(run.host, "shm_used_bytes"), max_of(run.host, "shm_total_bytes")
    has_workers = any(its.workers for p in run.processes for its in p.loaders.values())
    if has_workers and used is not None and total:
        is_full = used >= SHM_FULL_SHARE * total
        if is_full or (total <= SMALL_SHM_BYTES and run.status == "failed"):
            yield _pressure(
                "shm",
                f"shared memory {'is nearly full' if is_full else 'may have run out'}.",
                f"Workers hand batches over in /dev/shm. It holds {size(total)}, and {size(used)} "
                "was seen in use. When it is full they hang or die.",
                "Enlarge it (docker run --shm-size=8g), or lower num_workers and prefetch_factor.",
            )


def swapping(host: Series, judged: Mask | None) -> Iterator[Finding]:
    swap_rate = mean_of(host, "swap_in_bytes_per_s", judged) or 0
    if swap_rate >= SWAP_IN_BYTES_PER_S:
        yield _pressure(
            "swap",
            "the machine is swapping.",
            f"It reads {size(swap_rate)} a second back from swap.",
            "Use fewer workers, a lower prefetch_factor or a smaller cache, or get more RAM.",
        )


def waiting_for_a_disk(
    host: Series, judged: Mask | None, blocked: float | None = None
) -> Iterator[Finding]:
    """`blocked` is how many processes wait, if that is telling by itself."""
    io_wait_pct = mean_of(host, "io_wait_pct", judged) or 0
    if io_wait_pct >= IO_WAIT_PCT or blocked:
        rate = mean_of(host, "disk_read_bytes_per_s", judged)
        yield _pressure(
            "io_wait",
            "the cores sit waiting for a disk.",
            f"I/O wait is {io_wait_pct:.0f}% of CPU time"
            + (f", with {blocked:.1f} processes blocked" if blocked else "")
            + (f", at {size(rate)} read a second." if rate else "."),
            "Copy the data to a local SSD, or pack it so that it is read in order.",
        )


def _pressure(cause: str, headline: str, evidence: str, fix: str) -> Finding:
    return finding(
        "HOST_PRESSURE", "warning", headline=headline, evidence=evidence, fix=fix, cause=cause
    )
