"""Chains of memory-bound operators, and the next step for a sound model, on made-up profiles."""

from types import SimpleNamespace

import pytest

from whyidle.analysis.model.model_facts import ModelFacts
from whyidle.analysis.model.profile import ModelProfile, ScopeTime
from whyidle.model import kinds
from whyidle.model.claims import Baseline, Claim, Source
from whyidle.model.operators import Operator, OperatorKind, Scope, Stage
from whyidle.rules.earlier import Earlier
from whyidle.rules.engine import assess
from whyidle.rules.model.memory_bound import memory_bound
from whyidle.rules.model.next_step import next_step
from whyidle.rules.model.overview import with_overview
from whyidle.rules.model.unfused_optimizer import unfused_optimizer

BLOCK = Scope("Net.block", "Block", "net.py:7")
LINEAR = Scope("Net.fc", "Linear", "net.py:6")
KINDS = {
    "mm": OperatorKind.MATMUL,
    "native_batch_norm": OperatorKind.NORM,
    "_softmax": OperatorKind.SOFTMAX,
    "scatter_add_": OperatorKind.INDEX,
    "copy_": OperatorKind.COPY,
}


def ops(names, ms, scope=BLOCK, stage=Stage.FORWARD, within=(), dtype="float32", moved=1e7):
    made = []
    for name in names.split():
        kind = KINDS.get(name, OperatorKind.ELEMENTWISE)
        flops = 1e9 * ms * (kind is OperatorKind.MATMUL and moved > 1e4)
        sizes = {"calls": 1, "flops": flops, "moved_bytes": moved, "ms": ms}
        made.append(Operator(f"aten::{name}", kind, within, scope, stage, None, dtype, 0, **sizes))
    return made


def product(ms, **options):
    return ops("mm", ms, LINEAR, **options)


def facts_of(operators, card=None):
    scopes = tuple(ScopeTime(each.scope, each.stage, each.ms) for each in operators)
    baseline = Baseline(sum(each.ms for each in operators), has_a_device=bool(card))
    profile = ModelProfile(Source.TRACE, baseline, tuple(operators), scopes, bool(card), card)
    return SimpleNamespace(rank=None, trace=None, model=ModelFacts(profile))


def found(rule, operators, card=None, after=None):
    facts = facts_of(operators, card)
    before = [assess(Claim(kind, "", "", (), cause), None) for kind, cause in filter(None, [after])]
    return [assess(claim, claim.baseline) for claim in rule(facts, Earlier(facts, tuple(before)))]


def advice(operators, card=None):
    facts = facts_of(operators, card)
    return next_step(facts, Earlier(facts)).text


H100 = "NVIDIA H100 80GB HBM3"
BY_HAND = "pow mul add mul div mul"


def test_a_long_chain_is_named_by_its_line():
    [finding] = found(memory_bound, product(4) + ops(BY_HAND, 1))
    assert (finding.severity, finding.claim.where) == ("warning", "net.py:7")
    assert finding.forecast.speedup == pytest.approx(10 / 5.2)
    assert finding.claim.fixes[0].changes == {"compile": True}


def test_compiling_the_model_is_not_sold_for_a_chain_in_the_loss():
    [finding] = found(memory_bound, product(4) + ops(BY_HAND, 1, Scope(where="train.py:30")))
    assert "train.py:30 in a function under @torch.compile" in finding.claim.fixes[0].text
    assert finding.claim.fixes[0].changes is None


@pytest.mark.parametrize(
    "operators",
    [
        product(20) + ops(BY_HAND, 1),
        product(4) + ops(BY_HAND, 1, BLOCK._replace(is_compiled=True)),
        product(4) + ops(BY_HAND, 1, BLOCK._replace(module_class="GRU")),
        product(4) + ops(BY_HAND, 1, stage=Stage.OPTIMIZER),
        product(4) + ops(BY_HAND, 1, stage=Stage.BACKWARD),
        product(0.02) + ops(BY_HAND, 0.005, moved=1e3),
        3 * (product(1) + ops("native_batch_norm add_ relu_ copy_ copy_", 1)),
        product(2) + ops("bernoulli_ div_ mul", 1, within=("aten::dropout",)) + ops("add mul", 1),
    ],
)
@pytest.mark.parametrize("card", [None, H100])
def test_what_compiling_would_not_shorten_much_is_left_alone(operators, card):
    assert not found(memory_bound, operators, card)


def test_tanh_gains_on_a_gpu_and_not_on_a_cpu():
    operators = product(2) + ops("mul add mul add", 1) + ops("tanh", 2)
    assert found(memory_bound, operators, H100)
    assert not found(memory_bound, operators)
    assert "torch.compile" not in advice(operators)


@pytest.mark.parametrize(
    "after",
    [
        (kinds.MODEL_INEFFICIENT, "unfused_attention"),
        (kinds.MODEL_INEFFICIENT, "python_loop"),
        (kinds.LAUNCH_BOUND, None),
    ],
)
def test_time_is_not_sold_twice(after):
    operators = product(2) + ops("mul add masked_fill _softmax mul", 1) + product(2)
    assert found(memory_bound, operators, H100)
    assert not found(memory_bound, operators, H100, after)


def test_a_trace_s_optimizer():
    def step(algorithm, names):
        within = (f"Optimizer.step#{algorithm}.step",)
        return product(10) + ops(names, 5, Scope(), Stage.OPTIMIZER, within)

    foreach = step("AdamW", "_foreach_lerp_ _foreach_addcdiv_")
    [finding] = found(unfused_optimizer, foreach, H100)
    assert finding.forecast.speedup == pytest.approx(20 / (10 + 10 * 7 / 19))
    assert not found(unfused_optimizer, foreach, H100, (kinds.LAUNCH_BOUND, None))
    assert not found(unfused_optimizer, step("AdamW", "_foreach_add_ _fused_adamw_"), H100)
    assert not found(unfused_optimizer, step("Lion", "mul_ add_"), H100)
    assert not found(unfused_optimizer, step("SGD", "add_ add_"), H100)


def test_a_sound_model_ends_on_what_limits_it():
    dense = product(81) + ops("relu", 19)
    assert advice(dense) == (
        "81% of the step is matrix products at 1.0 TFLOP/s, so only a smaller model or faster "
        "hardware shortens that."
    )
    assert with_overview("Busy.", facts_of(dense, H100).model) == (
        "Busy. Costliest: Linear at net.py:6 (81%), Block at net.py:7 (19%). "
        "It reaches 810 GFLOP/s, an MFU of 1.2%."
    )
    assert "mixed precision" in advice(dense, H100)
    assert "precision" not in advice(product(81, dtype="bfloat16") + ops("relu", 19), H100)
    assert "Use float32" in advice(product(81, dtype="float64"))
    assert "led by scatter_add at net.py:7 (70%)" in advice(product(3) + ops("scatter_add_", 7))


def test_small_operators_call_for_a_larger_batch():
    assert advice(100 * ops("mm relu", 0.01, moved=1e3)).endswith("larger batch, or torch.compile.")
    compiled = BLOCK._replace(is_compiled=True)
    assert advice(100 * ops("mm relu", 0.01, compiled, moved=1e3)).endswith("larger batch.")


def test_a_modest_gain_from_compiling_is_the_next_step():
    assert "memory-bound operators, for about 1.2x. 77%" in advice(product(20) + ops(BY_HAND, 1))
