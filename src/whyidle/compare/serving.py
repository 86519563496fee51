"""Two sides of inference are compared by the token, and only as far as their loads are alike."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean
from typing import cast

from whyidle.model.summary import Report, Serving

# Mean lengths and concurrency that differ by less are the same load.
ALIKE_RATIO = 1.1
_LOAD = {"output_length": "answer", "prompt_length": "prompt", "concurrency": "concurrency"}


def figures_of(serving: Serving) -> dict[str, float | None]:
    plain = cast(dict[str, float | None], serving)
    return {
        "queue_mean_ms": serving["queue_ms"]["mean"],
        "ttft_median_ms": serving["ttft_ms"]["median"],
        "ttft_p99_ms": serving["ttft_ms"]["p99"],
        "e2e_median_ms": serving["e2e_ms"]["median"],
        "e2e_p99_ms": serving["e2e_ms"]["p99"],
        **{name: plain[name] for name in ("decode_tokens_per_s", "kv_cache_pct", *_LOAD)},
    }


def _means(before: list[Report], after: list[Report]) -> Iterator[tuple[str, float, float]]:
    """Of each part of the load that differs."""
    for name in _LOAD:
        sides = [
            [x for its in side if its["serving"] and (x := figures_of(its["serving"])[name])]
            for side in (before, after)
        ]
        if all(sides):
            first, second = map(fmean, sides)
            if max(first, second) > ALIKE_RATIO * min(first, second):
                yield name, first, second


def unequal_loads(before: list[Report], after: list[Report]) -> Iterator[str]:
    for name, first, second in _means(before, after):
        what = (
            "Concurrency differs"
            if name == "concurrency"
            else f"{_LOAD[name].title()} lengths differ"
        )
        yield f"{what}: {first:,.4g} before, {second:,.4g} after. That alone moves a token's cost."
    if any(its["serving"] and not its["serving"]["output_length"] for its in (*before, *after)):
        yield "The lengths of prompts and answers are unknown, so they are taken to be alike."


def lengths_could_explain(before: list[Report], after: list[Report], speedup: float) -> bool:
    """A token's cost changes at most in proportion to each length."""
    reach = 1.0
    for name, first, second in _means(before, after):
        reach *= 1 if name == "concurrency" else max(first, second) / min(first, second)
    return reach > 1 and 1 / reach <= speedup <= reach
