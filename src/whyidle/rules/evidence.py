"""Gathers what the rules are given about one rank."""

from __future__ import annotations

import functools

from whyidle.analysis.machine import readings
from whyidle.analysis.machine.cores import measure_cores
from whyidle.analysis.machine.links import Link, measure_clocks, slowest_link
from whyidle.analysis.ranks.selection import RankSelection
from whyidle.analysis.steps.step_stats import StepStats, with_causes
from whyidle.model.run import Run
from whyidle.model.summary import GpuReadings
from whyidle.rules import incomplete
from whyidle.rules.finding import Evidence
from whyidle.rules.utilization import job_util_pct


def link_of(run: Run, found: RankSelection) -> Link | None:
    processes = found.group.attempt.processes if found.group else []
    hosts = {process.host for process in processes}
    gpus = [gpu for p in processes for gpu in readings.gpus_of(run.nodes.get(p.host, run), p)]
    return slowest_link(len(hosts), gpus)


def gather(run: Run, found: RankSelection, gpus: list[GpuReadings]) -> Evidence | None:
    """About the rank that sets the pace. None if it has too few steps."""
    link = link_of(run, found)

    def about(stats: StepStats) -> Evidence:
        stats = with_causes(stats)
        process, window = stats.process, stats.edges_unix_s[1:]
        assert stats.steady and stats.causes
        node = run.on(process.host)
        here = [gpu for gpu in gpus if gpu.get("host") in (None, process.host)]
        cards = readings.gpus_of(node, process)
        ranks = sum(other.process.host == process.host for other in found.rank_stats)
        return Evidence(
            run=node,
            stats=stats,
            steady=stats.steady,
            causes=stats.causes,
            cores=measure_cores(process, ranks, node.host, window),
            gpus=here,
            own_gpus=[gpu for gpu in here if gpu["index"] in {card.index for card in cards}],
            spare_gpus=readings.spare_gpus(node, here),
            gpu_util_pct=job_util_pct(here) if here and here[0]["used_by_job"] else None,
            clocks=measure_clocks(cards[0], window) if cards else None,
            group=found.group,
            link=link,
            of_row=of_row,
        )

    @functools.cache
    def of_row(row: int) -> Evidence:
        assert found.group
        stats = found.group.rank_stats[row]
        return first if stats is focus else about(stats)

    focus = found.pace_setter
    if not focus or not focus.steady or len(focus.steady.step_ms) < incomplete.FEWEST_TIMED_STEPS:
        return None
    first = about(focus)
    return first
