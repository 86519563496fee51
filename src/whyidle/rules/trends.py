"""SLOWING_DOWN, RECOMPILING and cuDNN's autotuning: steps that grow, or keep meeting new shapes."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.analysis.rank_facts import RankFacts
from whyidle.analysis.steps.recompiles import Recompiles
from whyidle.analysis.steps.slow_stretch import MIN_STEP_GROWTH
from whyidle.analysis.steps.sudden_change import find_sudden_changes
from whyidle.analysis.steps.trends import Slowdown, find_slowdown
from whyidle.analysis.steps.work_per_step import more_work_explains
from whyidle.analysis.traces.totals import DeviceTotals
from whyidle.model.claims import Bucket, Claim, Fix, Gain
from whyidle.model.kinds import CUDNN_BENCHMARK, MODEL_INEFFICIENT, RECOMPILING, SLOWING_DOWN
from whyidle.rules.earlier import Earlier
from whyidle.rules.explanation import Explanation, claim_of, loss_claim
from whyidle.rules.forecast import cold_start_ms
from whyidle.rules.sudden_change import MODEL_PHASES, is_a_fault, sudden_claim
from whyidle.rules.wording import line_of, of_the_traced_step, place
from whyidle.units import count, duration, milliseconds, phase_label

MIN_SLOWDOWN_SHARE = 0.15
# A busy or hot machine slows every phase alike. One must outgrow the others by this factor,
OUTGROWS_OTHER_PHASES = 1.5
# or else the whole step must grow by this one.
WHOLE_STEP_GROWTH = 2.5
# In a CPU run shorter than this, a neighbour can slow the model alone, so more growth is needed.
SHORT_RUN_MS = 60_000
SHORT_RUN_MARGIN = 1.6

# A short last batch and a first validation each compile once more, which is no fault.
MIN_RECOMPILES = 3
MIN_RECOMPILE_SHARE = 0.10

MIN_AUTOTUNE_SHARE = 0.15
MIN_NEW_SHAPES = 5


def slowing_down(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise SLOWING_DOWN when steps turn slow at one point, or else keep getting slower."""
    rank = facts.rank
    if rank is None:
        return
    if earlier.has(MODEL_INEFFICIENT, "no_kv_cache") and not rank.stats.trains:
        return  # Each token takes longer than the last.
    table = rank.sampled.table
    if table.rollouts and table.rollouts.lengthen(table.rows):
        return  # Episodes get longer as an agent learns.
    for change in find_sudden_changes(rank):
        if is_a_fault(rank, change):
            yield sudden_claim(rank, change)
            return
    yield from _gradual(rank)


def _gradual(rank: RankFacts) -> Iterator[Claim]:
    """Raise SLOWING_DOWN when one phase grows from the first fifth of the run to the last."""
    slowdown = find_slowdown(rank.sampled.table, rank.sampled.samples)
    if slowdown is None or not rank.step.matters(slowdown.lost_ms, MIN_SLOWDOWN_SHARE):
        return
    early_step_ms = slowdown.early_ms + slowdown.others_early_ms
    late_step_ms = slowdown.late_ms + slowdown.others_late_ms
    if not _stands_out(rank, slowdown, early_step_ms, late_step_ms):
        return
    growth = late_step_ms / early_step_ms
    if more_work_explains(slowdown.work_growth, growth, slowdown.phase in MODEL_PHASES):
        return

    spot = slowdown.spot
    waits = rank.loader_waits
    if slowdown.phase == "input" and waits and waits.loader.workers:
        stages_ms = waits.cost.stages_ms
        spot = waits.cost.spots[max(stages_ms, key=stages_ms.__getitem__)]
    name = phase_label(slowdown.phase)
    evidence = (
        f"{name.capitalize()} grew from {milliseconds(slowdown.early_ms)} in the first "
        f"fifth of the run to {milliseconds(slowdown.late_ms)} in the last"
    )
    if spot:
        evidence += f", most of all at {place(spot, 'one line')}"
    gain_ms = slowdown.lost_ms
    if slowdown.phase in ("input", "residual"):
        gain_ms += cold_start_ms(rank, slowdown.lost_ms)
    fix = Fix(
        "Look for something that is added to in every step and gone through again: a list of "
        "results, a graph that is never detached, a file that is rewritten."
    )
    yield Claim(
        SLOWING_DOWN,
        f"steps went from {milliseconds(early_step_ms)} to {milliseconds(late_step_ms)}.",
        f"{evidence}.",
        (fix,),
        where=line_of(spot),
        lost_ms=slowdown.lost_ms,
        gain=Gain(gain_ms, frees_the_loader=slowdown.phase == "input"),
        explains={Bucket(slowdown.phase): slowdown.lost_ms},
    )


def _stands_out(
    rank: RankFacts, slowdown: Slowdown, early_step_ms: float, late_step_ms: float
) -> bool:
    """Return whether the growth is more than a busier machine would cause."""
    if late_step_ms < MIN_STEP_GROWTH * early_step_ms:
        return False
    margin = 1.0
    is_in_the_model = slowdown.phase in MODEL_PHASES
    if is_in_the_model and not rank.overlap and rank.steady.step_ms.sum() < SHORT_RUN_MS:
        margin = SHORT_RUN_MARGIN
    # The two ratios of growth are compared crosswise, since an early time may be 0.
    own_growth = slowdown.late_ms * slowdown.others_early_ms
    others_growth = slowdown.early_ms * slowdown.others_late_ms
    if own_growth >= margin * OUTGROWS_OTHER_PHASES * others_growth:
        return True
    return late_step_ms >= margin * WHOLE_STEP_GROWTH * early_step_ms


def recompiling(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise RECOMPILING when compiling again takes 10% of the steps' time or more."""
    for loss in earlier.unexplained(Bucket.COMPILING, MIN_RECOMPILE_SHARE):
        measured = loss.measured_on
        if isinstance(measured, DeviceTotals):
            yield loss_claim(RECOMPILING, loss, "goes to compiling", _traced_compiles(measured))
        elif isinstance(measured, RankFacts) and measured.recompiles:
            if measured.recompiles.steps < MIN_RECOMPILES:
                continue
            share = min(loss.baseline.share(loss.ms), 0.99)
            yield claim_of(
                RECOMPILING,
                loss,
                f"{share:.0%} of the steps' time goes to compiling again.",
                _recorded_recompiles(measured.recompiles),
                explains=dict.fromkeys((Bucket.LAUNCHES, Bucket.FORWARD), measured.compile_ms),
            )


def _recorded_recompiles(recompiles: Recompiles) -> Explanation:
    total = duration(recompiles.total_ms / 1000)
    evidence = f"{count(recompiles.steps, 'step')} compiled again, for {total}."
    example = recompiles.example
    if example is None:
        return Explanation(evidence, (Fix("Run with TORCH_LOGS=recompiles to see why."),))
    evidence += " This check failed"
    if example.function:
        evidence += f" in {example.function}"
    fix = "Pass values that change as tensors, and keep counters out of the compiled code."
    if "size" in example.reason or "stride" in example.reason:  # The words of Dynamo's guard.
        fix = "Pass dynamic=True to torch.compile, or pad inputs to a few fixed shapes."
    return Explanation(f"{evidence}: {example.reason}", (Fix(fix),), where=example.where)


def _traced_compiles(device: DeviceTotals) -> Explanation:
    idle = of_the_traced_step(device, device.idle_us["compiling"])
    return Explanation(
        f"After start-up, the GPU idles for {idle} while torch.compile works.",
        (Fix("See what changes with TORCH_LOGS=recompiles. For shapes, pass dynamic=True."),),
        where=device.blames["compiling"].where,
    )


def cudnn_autotuning(facts: Facts, earlier: Earlier) -> Iterator[Claim]:
    """Raise CUDNN_BENCHMARK when cuDNN searches for kernels again for each new input shape."""
    rank = facts.rank
    if rank is None or earlier.has(RECOMPILING):
        return
    settings = rank.process.settings
    if not (settings.cudnn_benchmark and settings.convolutional):
        return
    shapes = rank.shapes
    if shapes.new_steps < MIN_NEW_SHAPES:
        return
    evidence = (
        f"cudnn.benchmark is on, and {count(shapes.new_steps, 'step')} met a new input shape."
    )
    fix = Fix("Set torch.backends.cudnn.benchmark = False, or pad inputs to a few fixed shapes.")
    if shapes.extra_ms is None:
        headline = "cuDNN searches for its fastest kernels in nearly every step."
        yield Claim(CUDNN_BENCHMARK, headline, evidence, (fix,), cause="varying_shapes")
    elif rank.step.matters(shapes.extra_ms, MIN_AUTOTUNE_SHARE):
        share = min(rank.step.share(shapes.extra_ms), 1)
        yield Claim(
            CUDNN_BENCHMARK,
            f"{share:.0%} of each step goes to searching for cuDNN kernels.",
            f"{evidence} The model took longer in those.",
            (fix,),
            cause="varying_shapes",
            lost_ms=shapes.extra_ms,
            gain=Gain(shapes.extra_ms),
            explains={Bucket.FORWARD: shapes.extra_ms},
        )
