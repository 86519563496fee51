"""ROLLOUT_BOUND: collecting experience holds the updates up."""

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.model.claims import Claim
from whyidle.rules.earlier import Earlier


def rollout_bound(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    yield from ()
