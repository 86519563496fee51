"""Holds a forecast to the idle time that the driver saw on the job's own GPUs."""

from __future__ import annotations

from dataclasses import replace

from whyidle.analysis.machine.readings import steady_util_pct
from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.claims import Gain
from whyidle.model.readings import Gpu


def busy_ms(rank: RankFacts, cards: list[Gpu]) -> float | None:
    """Return the time in a step for which kernels run on these cards, if they take turns."""
    uuids = {card.uuid for card in cards}
    utils_pct = [steady_util_pct([gpu]) for gpu in rank.gpus if gpu["uuid"] in uuids]
    if not utils_pct or None in utils_pct:
        return None
    return min(sum(filter(None, utils_pct)) / 100, 1) * rank.step.ms


def idle_limit_ms(rank: RankFacts) -> float:
    """Return the most that the card which trains can idle in a step."""
    return rank.step.ms - (busy_ms(rank, rank.cards[:1]) or 0)


def within(gain: Gain, limit_ms: float) -> Gain:
    def held(time_ms: float | None) -> float | None:
        return time_ms and min(time_ms, limit_ms)

    return replace(
        gain, ms=min(gain.ms, limit_ms), least_ms=held(gain.least_ms), most_ms=held(gain.most_ms)
    )
