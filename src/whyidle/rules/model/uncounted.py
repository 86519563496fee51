"""Says why a model's FLOPs or MFU are missing, or only a lower bound."""

from __future__ import annotations

from collections.abc import Iterator

from whyidle.analysis.facts import Facts
from whyidle.analysis.model.model_facts import AT_LEAST_SHARE, ModelFacts
from whyidle.model.claims import Source
from whyidle.model.gaps import Gap, GapId
from whyidle.rules.earlier import Earlier
from whyidle.units import first_few

MAX_NAMES = 3
MAX_NAME_CHARACTERS = 60


def uncounted_flops(facts: Facts, earlier: Earlier) -> Iterator[Gap]:
    """Yield a gap for FLOPs that are missing or a lower bound, and for a GPU's missing MFU."""
    model = facts.model
    if model is None:
        return
    why = _why_uncounted(model)
    if why and model.flops_per_step is None:
        yield Gap(GapId.FLOPS, "FLOPs", why)
    elif why and model.flops_basis == "at_least":
        yield Gap(GapId.FLOPS, "some of the FLOPs", f"{why}, so the count is a lower bound")
    elif model.flops_basis == "estimated":
        why = "the sampled steps did unlike amounts of work, for inputs of one size"
        yield Gap(GapId.FLOPS, "exact FLOPs", why)
    if model.profile.is_on_a_device and model.flops_per_step and model.mfu_pct is None:
        yield Gap(GapId.MFU, "MFU", _why_no_mfu(model))


def _why_uncounted(model: ModelFacts) -> str | None:
    """Return the main reason, or None if there is none, as in a model that has no products."""
    profile = model.profile
    if model.uncounted_share >= max(AT_LEAST_SHARE, profile.unseen_share):
        return _why_operators_are_uncounted(model)
    if not profile.operators:
        return None  # The run ended before they were recorded.
    if profile.unseen_share >= AT_LEAST_SHARE:
        return f"{profile.unseen_share:.0%} of the model's time is in calls that were not sampled"
    if profile.is_from_module_shapes:
        return "only the inputs of modules were seen, and not the operators between them"
    if profile.is_on_a_device and _has_only_compiled_regions(model):
        return "the compiled code showed no operators, as happens under CUDA graphs"
    return None


def _has_only_compiled_regions(model: ModelFacts) -> bool:
    is_compiled = any(each.scope.is_compiled for each in model.profile.scopes)
    return is_compiled and model.flops_per_step is None


def _why_operators_are_uncounted(model: ModelFacts) -> str:
    profile = model.profile
    if profile.source is Source.TRACE and not any(each.shapes for each in profile.operators):
        return "the trace has no shapes; record it with record_shapes=True, or with --profile"
    names = [name[:MAX_NAME_CHARACTERS] for name in model.uncounted_ms]
    listed = first_few(names, MAX_NAMES)
    share = profile.baseline.share(sum(model.uncounted_ms.values()))
    return f"{share:.0%} of the time is in operators with no formula or no shapes: {listed}"


def _why_no_mfu(model: ModelFacts) -> str:
    card = model.profile.card
    if card is None:
        return "the GPU's name is not known"
    if model.peaks is None:
        return f"the peak of the {card} is not known"
    if model.dtype is None:
        return "the dtype of the model's products was not recorded"
    if model.peaks.tflops_per_s(model.number_format) is None:
        return f"the {card} has no known peak for {model.dtype}"
    return f"the model is faster than the card's {model.dtype} peak, so it must use another dtype"
