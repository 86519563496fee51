"""What a vmstat log says of why a GPU waits."""

from __future__ import annotations

from whyidle.analysis.arrays import Window, during, mean_of
from whyidle.model.run import Series
from whyidle.model.summary import Finding
from whyidle.rules.finding import finding
from whyidle.rules.host import swapping, waiting_for_a_disk

FULL_CPU_PCT = 85
# Among many cores, a few workers that wait for a disk hardly show as I/O wait.
BLOCKED_PROCESSES = 1


def host_causes(host: Series, window: Window, gpu_starves: bool) -> tuple[list[Finding], str]:
    """The causes, or else a sentence on what the log rules out."""
    inside = during(host, window)
    cpu_pct, runnable, blocked = (
        mean_of(host, name, inside) or 0 for name in ("cpu_pct", "runnable", "blocked")
    )
    found = list(swapping(host, inside))
    if gpu_starves:
        is_blocked = blocked >= max(BLOCKED_PROCESSES, runnable / 2)
        found += waiting_for_a_disk(host, inside, blocked if is_blocked else None)
    if gpu_starves and cpu_pct >= FULL_CPU_PCT:
        found.append(
            finding(
                "CPU_CONTENTION",
                "warning",
                headline="the cores are full.",
                evidence=f"The CPU is {cpu_pct:.0f}% busy, with {runnable:.1f} processes ready to "
                "run. If that is a job's, the likely cause is preprocessing in the loader, and not "
                "storage.",
                fix="Do less work per sample, or get more cores; more workers will not help. "
                "`whyidle run train.py` names the line.",
            )
        )
    rest = (
        f" The CPU is {cpu_pct:.0f}% busy and no local disk is waited for, so there is room for "
        "more loader workers."
    )
    return found, "" if found else rest
