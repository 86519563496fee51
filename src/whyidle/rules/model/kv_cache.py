"""MODEL_INEFFICIENT: decoding that runs the whole prefix again for each token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from whyidle.analysis.facts import Facts
from whyidle.analysis.model import fixed_costs
from whyidle.analysis.model.cached_cost import FixedCosts, saving_of
from whyidle.analysis.model.decoding import RepeatedCalls, find_repeated_calls
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.analysis.steps.step_table import StepTable
from whyidle.changes import USE_CACHE
from whyidle.model.arrays import Floats, Mask
from whyidle.model.claims import Baseline, Basis, Bucket, Claim, Fix, Gain
from whyidle.model.kinds import MODEL_INEFFICIENT, Workload
from whyidle.model.operators import OperatorKind, Stage
from whyidle.model.process import Process
from whyidle.model.summary import PHASES
from whyidle.rules.earlier import Earlier
from whyidle.rules.wording import at
from whyidle.units import milliseconds

# Policy: a cache is a change to the model, so it must save this share of the time.
MIN_LOST_SHARE = 0.15


class _Timed(NamedTuple):
    """The part of a timeline that the gain is a share of."""

    table: StepTable
    process: Process
    weights: Floats | Mask  # For each segment: how many it stands for, or 0 outside that part.
    baseline: Baseline
    baselines: int  # How many of those it holds.


def no_kv_cache(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise MODEL_INEFFICIENT when running prefixes again takes 15% of the time or more."""
    timed = _timed_part(facts)
    if timed is None:
        return
    models = find_repeated_calls(timed.table, timed.process)
    models = [calls for calls in models if timed.weights[calls.begins].any()]
    if not models:
        return
    main = max(models, key=lambda calls: calls.ms.sum())
    fixed = _fixed_costs(facts, timed, main)
    all_ms = sum(calls.ms.sum() for calls in models)
    gains_ms = np.zeros(3)
    explains: Counter[Bucket] = Counter()
    basis = Basis.MEASURED
    for calls in models:
        share = calls.ms.sum() / max(all_ms, 1e-9)
        saving = saving_of(calls, fixed.scaled(share), timed.table.device is not None)
        weights = timed.weights[calls.begins]
        counted = weights > 0
        saved_ms = (np.array(saving[:3]) * weights)[:, counted].sum(axis=1).clip(
            0
        ) / timed.baselines
        gains_ms += saved_ms
        phase = np.bincount(timed.table.phase[calls.begins[counted]]).argmax()
        explains[Bucket(PHASES[phase])] += saved_ms[0]
        if calls is main:
            basis = saving.basis
    likely_ms, least_ms, most_ms = gains_ms.tolist()
    gain = Gain(likely_ms, least_ms, most_ms)
    if not timed.baseline.matters(gain.ms, MIN_LOST_SHARE):
        return
    where = _decoding_line(facts, timed.process)
    yield Claim(
        MODEL_INEFFICIENT,
        "each new token runs the whole prefix again.",
        _evidence(main),
        (_fix(facts, main, where),),
        cause="no_kv_cache",
        where=where,
        lost_ms=gain.ms,
        gain=gain,
        baseline=timed.baseline,
        basis=basis,
        explains=explains,
    )


def _timed_part(facts: Facts) -> _Timed | None:
    """Return the timed steps, or else all of the few requests that there were."""
    rank = facts.rank
    if rank:
        table = rank.sampled.table
        return _Timed(table, rank.process, table.weights, rank.step, table.timed_count)
    if facts.stats is None:
        return None
    process = facts.stats.process.unpacked()
    process.read_every_mark()
    whole = step_table_of(process)
    if whole is None:
        return None
    first, last = whole.steps.edges[[0, -1]]
    segments = np.zeros(len(whole.timeline), dtype=bool)
    segments[first:last] = True
    total_ms = float(whole.duration_us[segments].sum() / 1000)
    if total_ms <= 0:
        return None
    has_a_device = process.device is not None
    baseline = Baseline(total_ms, False, total_ms / 1000, has_a_device=has_a_device)
    return _Timed(whole, process, segments, baseline, 1)


def _fixed_costs(facts: Facts, timed: _Timed, main: RepeatedCalls) -> FixedCosts:
    """Return those of all the calls that one token takes."""
    weights_ms = fixed_costs.weights_ms(timed.process, facts.model)
    if facts.model is None or facts.rank is None:
        return FixedCosts(weights_ms, 0.0)
    tokens = timed.weights[main.begins].sum() / timed.baselines
    operator_count = sum(each.calls for each in facts.model.select(stages=[Stage.FORWARD])) / tokens
    operators_ms = fixed_costs.operators_ms(operator_count, timed.process.device is not None)
    slowdown = fixed_costs.slowdown_by_neighbours(facts.rank)
    return FixedCosts(weights_ms, operators_ms).scaled(slowdown)


def _decoding_line(facts: Facts, process: Process) -> str | None:
    if facts.serving and facts.serving.where:
        return facts.serving.where
    lines = [note["where"] for note in process.notes("prefix") if note["is_repeated"]]
    lines += [frame.where for frame in process.model_calls]
    return next(filter(None, lines), None)


def _evidence(calls: RepeatedCalls) -> str:
    shortest = np.nanmin(calls.length)
    longest = np.nanmax(calls.length)
    return (
        f"The model's input grows a token at a time, from {shortest:,.0f} to {longest:,.0f}, and a "
        f"call takes {milliseconds(float(np.median(calls.ms)))}. With a cache it would be given "
        "one token."
    )


def _fix(facts: Facts, calls: RepeatedCalls, where: str | None) -> Fix:
    if facts.workload is Workload.GENERATION:
        return Fix(f"Pass use_cache=True to generate(){at(where)}.", changes={USE_CACHE: True})
    if facts.model and facts.model.select([OperatorKind.RECURRENT]):
        return Fix("Pass only the newest token, and keep the state: out, state = rnn(last, state).")
    text = (
        "Keep each layer's keys and values, and pass only the newest token: k = torch.cat([past_k, "
        "k], dim=-2), and the same for v. With transformers, pass past_key_values back in."
    )
    if calls.source_length:
        text += " Encode the source once."
    if calls.is_cropped.any():
        text += (
            f" Past the window of {np.nanmax(calls.length):,.0f} tokens, a cache is not exact if "
            "positions are absolute."
        )
    return Fix(text)
