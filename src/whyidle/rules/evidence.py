"""Gathers what the rules are given about one rank."""

from __future__ import annotations

import functools

from whyidle.analysis import machine
from whyidle.analysis.account import Account, with_causes
from whyidle.analysis.cores import measure_cores
from whyidle.analysis.links import Link, measure_clocks, slowest_link
from whyidle.analysis.survey import Survey
from whyidle.model.report import GpuReadings
from whyidle.model.run import Run
from whyidle.rules import incomplete
from whyidle.rules.finding import Evidence
from whyidle.rules.utilization import job_util_pct


def link_of(run: Run, found: Survey) -> Link | None:
    processes = found.team.attempt.processes if found.team else []
    hosts = {process.host for process in processes}
    gpus = [gpu for p in processes for gpu in machine.gpus_of(run.nodes.get(p.host, run), p)]
    return slowest_link(len(hosts), gpus)


def gather(run: Run, found: Survey, gpus: list[GpuReadings]) -> Evidence | None:
    """About the rank that sets the pace. None if it has too few steps."""
    link = link_of(run, found)

    def about(account: Account) -> Evidence:
        account = with_causes(account)
        process, window = account.process, account.edges_unix_s[1:]
        assert account.steady and account.causes
        node = run.on(process.host)
        here = [gpu for gpu in gpus if gpu.get("host") in (None, process.host)]
        cards = machine.gpus_of(node, process)
        ranks = sum(other.process.host == process.host for other in found.accounts)
        return Evidence(
            run=node,
            account=account,
            steady=account.steady,
            causes=account.causes,
            cores=measure_cores(process, ranks, node.host, window),
            gpus=here,
            own_gpus=[gpu for gpu in here if gpu["index"] in {card.index for card in cards}],
            spare_gpus=machine.spare_gpus(node, here),
            gpu_util_pct=job_util_pct(here) if here and here[0]["used_by_job"] else None,
            clocks=measure_clocks(cards[0], window) if cards else None,
            team=found.team,
            link=link,
            of_row=of_row,
        )

    @functools.cache
    def of_row(row: int) -> Evidence:
        assert found.team
        account = found.team.accounts[row]
        return first if account is focus else about(account)

    focus = found.pace_setter
    if not focus or not focus.steady or len(focus.steady.step_ms) < incomplete.FEWEST_TIMED_STEPS:
        return None
    first = about(focus)
    return first
