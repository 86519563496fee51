"""Steps that get slower, or that keep meeting something new."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.model.summary import Finding
from whyidle.rules.finding import Evidence, finding, place
from whyidle.rules.forecast import CRITICAL_SHARE, Gain, cold_start_ms, loss
from whyidle.units import count, duration, milliseconds

SLOWDOWN_SHARE = 0.15
# A busy or hot machine slows every phase alike. One must outgrow the others by this factor,
OUTGROWS = 1.5
# or else the whole step must grow by this one.
WHOLE_STEP_GROWS = 2.5

# A short last batch and a first validation each compile once more, and are no habit.
FEWEST_RECOMPILES = 3
RECOMPILE_SHARE = 0.10

AUTOTUNE_SHARE = 0.15
FEWEST_NEW_SHAPES = 5
# A neighbour can slow a model on the CPU for a spell, its memory-bound phases most of all.
SPELL_MS, NOISE_MARGIN = 60_000, 1.6


def slowing_down(seen: Evidence) -> Iterator[Finding]:
    slow = seen.causes.slowdown
    if slow is None or not seen.matters(slow.lost_ms, SLOWDOWN_SHARE):
        return
    early_ms, late_ms = slow.early_ms + slow.others_early_ms, slow.late_ms + slow.others_late_ms
    in_the_model = slow.phase in ("forward", "backward", "optimizer")
    may_be_noise = in_the_model and not seen.causes.overlap and seen.steady.step_ms.sum() < SPELL_MS
    margin = NOISE_MARGIN if may_be_noise else 1
    own, others = slow.late_ms * slow.others_early_ms, slow.early_ms * slow.others_late_ms
    stands_out = (
        own >= margin * OUTGROWS * others or late_ms >= margin * WHOLE_STEP_GROWS * early_ms
    )
    if late_ms < 1.25 * early_ms or not stands_out:
        return
    spot, loading = slow.spot, seen.causes.loading
    if slow.phase == "input" and loading and loading.loader.workers:
        stages_ms = loading.cost.stages_ms
        spot = loading.cost.spots[max(stages_ms, key=stages_ms.__getitem__)]
    seen.explained_ms[slow.phase] += slow.lost_ms
    evidence = (
        f"{slow.phase.capitalize()} grew from {milliseconds(slow.early_ms)} in the first fifth of "
        f"the run to {milliseconds(slow.late_ms)} in the last"
    )
    pause_ms = slow.lost_ms if slow.phase in ("input", "residual") else 0
    found = loss(
        seen,
        "SLOWING_DOWN",
        slow.lost_ms,
        "",
        evidence=evidence + (f", most of all at {place(spot, 'one line')}." if spot else "."),
        fix="Look for something that is added to in every step and gone through again: a list of "
        "results, a graph that is never detached, a file that is rewritten.",
        where=spot.where if spot else None,
        gain=Gain(slow.lost_ms + cold_start_ms(seen, pause_ms)),
        frees_the_loader=slow.phase == "input",
    )
    found["headline"] = f"steps went from {milliseconds(early_ms)} to {milliseconds(late_ms)}."
    yield found


def recompiling(seen: Evidence) -> Iterator[Finding]:
    """Judged over all steps: Dynamo gives up after a few, so they may all pass for warm-up."""
    again = seen.causes.recompiles
    if again is None or again.steps < FEWEST_RECOMPILES:
        return
    share = min(again.total_ms / max(again.all_steps_ms, 1e-6), 0.99)
    if share < RECOMPILE_SHARE:
        return
    seen.explained_ms["launches"] += seen.steady.compile_ms
    seen.explained_ms["forward"] += seen.steady.compile_ms
    evidence = (
        f"{count(again.steps, 'step')} compiled again, for {duration(again.total_ms / 1000)}."
    )
    fix = "Run with TORCH_LOGS=recompiles to see why."
    if example := again.example:
        inside = f" in {example.function}" if example.function else ""
        evidence += f" This check failed{inside}: {example.reason}"
        fix = "Pass values that change as tensors, and keep counters out of the compiled code."
        if "size" in example.reason or "stride" in example.reason:
            fix = "Pass dynamic=True to torch.compile, or pad inputs to a few fixed shapes."
    found = finding(
        "RECOMPILING",
        "critical" if share >= CRITICAL_SHARE else "warning",
        headline=f"{share:.0%} of the steps' time goes to compiling again.",
        evidence=evidence,
        fix=fix,
        where=example.where if example else None,
    )
    found["lost_ms_per_step"] = again.total_ms / again.all_steps
    found["speedup"], found["saved_s"] = 1 / (1 - share), again.total_ms / 1000
    yield found


def autotuning(seen: Evidence) -> Iterator[Finding]:
    settings, shapes = seen.stats.process.settings, seen.causes.shapes
    if not (settings.cudnn_benchmark and settings.convolutional):
        return
    if shapes.new_steps < FEWEST_NEW_SHAPES or seen.earlier("RECOMPILING"):
        return
    evidence = (
        f"cudnn.benchmark is on, and {count(shapes.new_steps, 'step')} met a new input shape."
    )
    fix = "Set torch.backends.cudnn.benchmark = False, or pad inputs to a few fixed shapes."
    if shapes.extra_ms is None:
        yield finding(
            "CUDNN_BENCHMARK",
            "warning",
            headline="cuDNN searches for its fastest kernels in nearly every step.",
            evidence=evidence,
            fix=fix,
            cause="varying_shapes",
        )
    elif seen.matters(shapes.extra_ms, AUTOTUNE_SHARE):
        seen.explained_ms["forward"] += shapes.extra_ms
        yield loss(
            seen,
            "CUDNN_BENCHMARK",
            shapes.extra_ms,
            "goes to searching for cuDNN kernels",
            evidence=f"{evidence} The model took longer in those.",
            fix=fix,
            cause="varying_shapes",
        )
