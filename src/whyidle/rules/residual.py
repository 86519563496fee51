"""RESIDUAL_HEAVY: time outside input, copies and the model, and Python that hides in forward."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.causes import hand_made_batches
from whyidle.analysis.stacks.classify import BATCHES
from whyidle.analysis.stacks.host_work import HostWork
from whyidle.model.summary import Finding, HostWorkItem
from whyidle.rules.finding import Evidence, place
from whyidle.rules.forecast import Gain, cold_start_ms, loss, most_gain_ms
from whyidle.units import milliseconds

# More than input's threshold, because the residual holds the bookkeeping that every loop has.
RESIDUAL_SHARE = 0.20
# Once the residual is heavy, each of its causes that takes this much gets a finding.
PART_SHARE = 0.10

# What the time goes to, and the fix.
WORDS = {
    "checkpoint": (
        "goes to saving checkpoints",
        "Save less often, or copy the state to the CPU and write it in the background.",
    ),
    "validation": (
        "goes to validation",
        "Validate less often, on fewer samples, or in larger batches. The same holds for "
        "sampling and rollouts.",
    ),
    "logging": (
        "goes to logging",
        "Log less often, or hand the writing to a background thread.",
    ),
    "gc": (
        "goes to garbage collection",
        "Call gc.freeze() before the loop, so that collections skip the objects made at start-up, "
        "and collect rarely: raise gc.set_threshold(), and keep gc.collect() out of the loop.",
    ),
    "empty_cache": (
        "goes to empty_cache()",
        "Remove the call: PyTorch reuses cached memory, and empties the cache itself if it must.",
    ),
    "user_code": (
        "is spent outside the model",
        "Run it less often, make it cheaper, or move it off the training thread.",
    ),
    BATCHES: (
        "is spent preparing the batch in the loop",
        "Move it into the data set or collate_fn, where workers overlap it, or onto the GPU.",
    ),
}
_IN_FORWARD = (
    "is Python work inside forward",
    "Replace it with operations on whole tensors, work it out once, or move it into the loader.",
)


def costs(seen: Evidence) -> list[HostWorkItem]:
    return [
        HostWorkItem(
            cause=_cause(part),
            where=part.spot.where if part.spot else None,
            name=part.spot.name if part.spot else None,
            ms_per_step=part.ms,
            every_steps=part.every_steps,
        )
        for part in _parts(seen)
        if seen.share(part.ms) >= 0.01
    ]


def residual_heavy(seen: Evidence) -> Iterator[Finding]:
    if not seen.steady.model_ms:
        return
    residual_ms = seen.unexplained_ms("residual")
    is_heavy = seen.matters(residual_ms, RESIDUAL_SHARE)
    named_ms = 0.0
    for part in _parts(seen):
        lost_ms = sum(max(ms - seen.explained_ms[phase], 0) for phase, ms in part.phases_ms.items())
        outside_ms = min(part.phases_ms.get("residual", 0.0), lost_ms)
        if seen.matters(lost_ms, PART_SHARE if is_heavy and outside_ms else RESIDUAL_SHARE):
            named_ms += outside_ms
            seen.explained_ms["launches"] += lost_ms - outside_ms
            yield _named(seen, part, lost_ms)
    if seen.matters(residual_ms - named_ms, RESIDUAL_SHARE) or (is_heavy and not named_ms):
        yield _unnamed(seen, residual_ms - named_ms)


def _parts(seen: Evidence) -> list[HostWork]:
    batches = hand_made_batches(seen.steady, seen.causes)
    return [part for part in seen.causes.parts if part is not batches]


def _cause(part: HostWork) -> str:
    return "user_code" if part.cause == BATCHES else part.cause


def words_for(seen: Evidence, part: HostWork) -> tuple[str, str, str, str]:
    """Its cause, what the time goes to, the evidence and the fix."""
    what, fix = WORDS[part.cause]
    if part.cause == "user_code" and part.in_a_module:
        what, fix = _IN_FORWARD
    spot, every = part.spot, part.every_steps
    subject = place(spot, "It")
    if spot and spot.called_from:
        subject += f", called from {spot.called_from},"
    if part.cause == "gc":
        subject = "Collecting" + (f", mostly at {spot.where}," if spot and spot.where else "")
    evidence = f"{subject} takes {seen.of_the_step(part.ms)}"
    if every >= len(seen.steady.step_ms):
        evidence += f": {milliseconds(part.ms * every)}, once"
    elif every >= 1.5:
        evidence += f": {milliseconds(part.ms * every)} every {every:,.0f} steps"
    evidence += ", mostly blocked." if part.blocked_share > 0.5 else "."
    return _cause(part), what, evidence, fix


def _named(seen: Evidence, part: HostWork, lost_ms: float) -> Finding:
    cause, what, evidence, fix = words_for(seen, part)
    spot, every = part.spot, part.every_steps
    cold_ms = cold_start_ms(seen, part.phases_ms.get("residual", 0.0) * every) / max(every, 1)
    return loss(
        seen,
        "RESIDUAL_HEAVY",
        lost_ms,
        what,
        evidence=evidence + _span(seen, lost_ms),
        fix=fix,
        cause=cause,
        where=spot.where if spot else None,
        gain=Gain(lost_ms + cold_ms, lost_ms, most_gain_ms(seen, part.host_ms)),
    )


def _span(seen: Evidence, lost_ms: float) -> str:
    # A span that is much longer holds other work too, and explains nothing.
    spans = [(ms, name) for name, ms in seen.steady.spans_ms.items() if 0.5 < ms / lost_ms < 1.1]
    return f' The span "{max(spans)[1]}" takes {milliseconds(max(spans)[0])}.' if spans else ""


def _unnamed(seen: Evidence, lost_ms: float) -> Finding:
    evidence = f"Time outside input, copies and the model takes {seen.of_the_step(lost_ms)}."
    fix = 'Wrap suspects in whyidle.span("name") to time them, or run the job for longer.'
    others = [p for p in _parts(seen) if p.spot and p.spot.where and seen.share(p.ms) < PART_SHARE]
    if seen.causes.overlap and seen.causes.overlap.host_other_ms < lost_ms / 2:
        evidence += " It is the GPU's own work, launched between the model's calls."
        fix = "Look at the tensor operations in the loop: metrics, augmentation, a moving average."
    elif others:
        sizes = (f"{place(part.spot, '')} {milliseconds(part.ms)}" for part in others[:2])
        evidence += f" No one line stands out: {', '.join(sizes)}."
        fix = "A larger batch spreads these costs over more samples."
    return loss(
        seen,
        "RESIDUAL_HEAVY",
        lost_ms,
        WORDS["user_code"][0],
        evidence=evidence + _span(seen, lost_ms),
        fix=fix,
    )
