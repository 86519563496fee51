"""The figures of the steady state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from whyidle import marks
from whyidle.analysis import phases, throughput
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.scan import latest
from whyidle.analysis.turns import main_model_calls
from whyidle.model.report import PHASES
from whyidle.model.run import Floats, Loader, Mask, Process, Timeline


@dataclass(frozen=True)
class Steady:
    """Every `_ms` but `step_ms` is a mean per step."""

    step_ms: Floats
    phases_ms: dict[str, float]  # Only the phases that were seen.
    host_input_ms: float  # Before overlap with the device's work is taken off.
    quickest_fed_ms: float  # The shortest step, less its input.
    quick_model_ms: float  # The model's time in its quickest tenth of steps.
    opening_ms: float  # The part of input that is spent starting a pass over the loader.
    validation_ms: float
    compile_ms: float
    spans_ms: dict[str, float]
    loader: Loader | None
    samples_per_s: float | None
    tokens_per_s: float | None
    batch_size: int | None  # The samples in a typical step.
    elements_per_sample: float | None  # Of the model's first input.

    @property
    def mean_ms(self) -> float:
        return float(self.step_ms.mean())

    @property
    def model_ms(self) -> float:
        return sum(self.phases_ms.get(name, 0.0) for name in ("forward", "backward", "optimizer"))


def measure_steady(ledger: Ledger, process: Process, fed_by_a_thread: bool) -> Steady:
    timeline, steps, validation = ledger.timeline, ledger.steps, ledger.validation
    samples = throughput.samples_per_step(timeline, steps, validation)
    is_input = ledger.phase == phases.INPUT
    seen = np.array([ledger.in_steady[ledger.phase == i].any() for i in range(len(PHASES))])
    seen[phases.RESIDUAL] = True
    seen[phases.INPUT] |= fed_by_a_thread
    seen[phases.H2D] |= ledger.device is not None
    phases_us = ledger.timed_phases_us
    means_ms, step_ms = phases_us.mean(axis=0) / 1000, phases_us.sum(axis=1) / 1000
    model_ms = sum(phases_us[:, phase] for phase in phases.IN_THE_MODEL) / 1000
    background_loader = next(iter(process.loaders.values()), None) if fed_by_a_thread else None
    calls = main_model_calls(timeline) & ledger.in_steady & ~validation
    rows, elements = (
        timeline.size[calls & (timeline.has(marks.END) == end)].sum() for end in (False, True)
    )
    return Steady(
        step_ms=step_ms,
        phases_ms={PHASES[i]: float(means_ms[i]) for i in np.flatnonzero(seen)},
        host_input_ms=ledger.mean(ledger.host_duration_us, is_input) / 1000,
        quickest_fed_ms=float((step_ms - phases_us[:, phases.INPUT] / 1000).min()),
        quick_model_ms=float(np.quantile(model_ms, 0.1)),
        opening_ms=ledger.mean_ms(is_input & _starts_a_pass(timeline)),
        validation_ms=ledger.mean_ms(validation),
        compile_ms=float(ledger.compile_us[ledger.timed].mean() / 1000),
        spans_ms=_spans_ms(ledger, process.span_names),
        loader=_slowest_loader(ledger, process.loaders) or background_loader,
        samples_per_s=_per_s(ledger, samples),
        batch_size=int(np.median(samples[ledger.timed])) or None,
        elements_per_sample=float(elements / rows) if rows and elements else None,
        tokens_per_s=_per_s(ledger, throughput.declared(timeline, steps, timeline.key)),
    )


def _per_s(ledger: Ledger, counts: Floats) -> float | None:
    return float(counts[ledger.timed].sum() / ledger.steady_us * 1e6) or None


def _starts_a_pass(timeline: Timeline) -> Mask:
    """iter(loader) and its first fetch, which waits for the workers to start."""
    at = np.flatnonzero(timeline.begins(marks.INPUT))
    opening = timeline.has(marks.OPENING)[at]
    starts = np.zeros(len(timeline), dtype=bool)
    starts[at] = opening | np.roll(opening, 1)
    return starts


def _spans_ms(ledger: Ledger, names: dict[int, str]) -> dict[str, float]:
    timeline, spans_ms = ledger.timeline, {}
    for key in np.unique(timeline.key[timeline.about(marks.SPAN)]):
        own = timeline.key == key
        opens, closes = own & timeline.begins(marks.SPAN), own & timeline.ends(marks.SPAN)
        at, is_open = opens | closes, np.zeros(len(timeline), dtype=bool)
        is_open[at] = np.cumsum(opens[at]) > np.cumsum(closes[at])
        inside = latest(at, is_open)
        if (inside & ledger.in_steady).any():
            spans_ms[names.get(key, "unnamed")] = ledger.mean_ms(inside)
    return spans_ms


def _slowest_loader(ledger: Ledger, loaders: dict[int, Loader]) -> Loader | None:
    fetches = ledger.timeline.begins(marks.INPUT) & ledger.in_steady & ~ledger.validation
    by_pass_us = np.bincount(ledger.timeline.key[fetches], ledger.duration_us[fetches])
    waits_us: dict[Loader | None, float] = {}
    for key in np.flatnonzero(by_pass_us):
        loader = loaders.get(int(key))
        waits_us[loader] = waits_us.get(loader, 0.0) + by_pass_us[key]
    return max(waits_us, key=waits_us.__getitem__, default=None)
