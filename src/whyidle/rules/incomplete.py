"""When there is too little to judge: what is missing, and how to get it."""

from __future__ import annotations

from whyidle.analysis.steps.step_stats import StepStats
from whyidle.model.run import Run
from whyidle.model.summary import Finding
from whyidle.rules.finding import finding
from whyidle.units import count

FEWEST_TIMED_STEPS = 3
OTHER_THREADS_SHARE = 0.25


def too_few_steps(run: Run, stats: StepStats | None) -> Finding:
    if stats is not None:
        timed = len(stats.steady.step_ms) if stats.steady else 0
        return incomplete(
            "too few steps to judge.",
            f"The job took {count(stats.count, 'step')}; {timed} could be timed after warm-up.",
            "Let it run for 10 steps or more. If it did, mark each with whyidle.step().",
        )
    if run.status == "running":
        return incomplete(
            "no step yet.", "The job is still starting up.", "Ask again once it is training."
        )
    if run.status != "complete":
        return incomplete(
            "the job ended before its first step.",
            "No weight update, batch or model call was seen to finish.",
            "See the job's own output for why it ended, then run it again.",
        )
    if run.processes:
        return incomplete(
            "no step was found.",
            "The job imported torch, but no weight update, batch or model call was seen.",
            "Call whyidle.step() once in each turn of the loop.",
        )
    return incomplete(
        "no process reported.",
        "The job may not have imported torch. Or its Python missed the probe: it is older than "
        "3.10, ran with -I, -E or -S, had PYTHONPATH replaced, or is in a container or on "
        "another machine.",
        "Put `whyidle run` right in front of the Python that trains, or call whyidle.start() "
        "in the job.",
    )


def model_unseen() -> Finding:
    return incomplete(
        "the model's work was not seen.",
        "The steps hold no module call, backward pass or weight update.",
        'Wrap the model\'s work in whyidle.span("forward").',
    )


def split_over_threads(stats: StepStats) -> Finding | None:
    if stats.steps_on_other_threads < stats.count * OTHER_THREADS_SHARE:
        return None
    return incomplete(
        "several threads take steps.",
        "Only the busiest one is timed, so the others' work looks like its residual.",
        "Run the steps on one thread, or one process each, to get a verdict.",
    )


def incomplete(headline: str, evidence: str, fix: str) -> Finding:
    return finding("INCOMPLETE_DATA", "info", headline=headline, evidence=evidence, fix=fix)
