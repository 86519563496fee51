"""MFU, lower bounds, bounds and the list of modules, from made-up profiles."""

from types import SimpleNamespace

import pytest

from whyidle.analysis.model.model_facts import ModelFacts
from whyidle.analysis.model.parts import MAX_MODULES
from whyidle.analysis.model.peaks import peaks_of
from whyidle.analysis.model.profile import ModelProfile
from whyidle.model.claims import Baseline, Source
from whyidle.model.operators import Operator, OperatorKind, Scope, Stage
from whyidle.rules.model.uncounted import uncounted_flops

A100 = "NVIDIA A100-SXM4-80GB"


def operator(flops, ms=10.0, kind="matmul", dtype="bfloat16", moved=1e6, module=None):
    scope = Scope(module, "Layer")
    rest = (((1,),), dtype, 0, 1, flops, moved, ms)
    return Operator(f"a::{kind}", OperatorKind(kind), (), scope, Stage.FORWARD, *rest)


def facts_of(*operators, card=A100, **fields):
    on_a_gpu = card is not None
    return ModelFacts(
        ModelProfile(Source.TRACE, Baseline(100), operators, (), on_a_gpu, card, **fields)
    )


def gaps(model):
    return {gap.id.value: gap.why for gap in uncounted_flops(SimpleNamespace(model=model), None)}


@pytest.mark.parametrize(
    ("card", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA A100-PCIE-40GB", 312),
        ("Tesla V100-SXM2-16GB", 125),
        ("AMD Instinct MI300X", 1307.4),
        ("NVIDIA A10G", None),
        ("NVIDIA A10-24Q", None),
        ("NVIDIA RTX A4000", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_peaks(card, peak):
    peaks = peaks_of(card)
    assert (peaks and peaks.float16) == peak


def test_mfu_is_against_the_peak_of_the_format_in_use():
    single = operator(1e12, dtype="float32")
    assert facts_of(operator(15.6e12), single).mfu_pct == pytest.approx(100 * 166 / 312)
    assert facts_of(single).peak_tflops_per_s == 19.5
    assert facts_of(single, uses_tf32=True).peak_tflops_per_s == 156
    assert facts_of(operator(1e12, kind="convolution", dtype="float32")).peak_tflops_per_s == 156


def test_a_missing_mfu_is_explained_but_not_on_a_cpu():
    too_fast = facts_of(operator(3e12, dtype="float32"))
    unknown = facts_of(operator(3e12), card="Acme 9")
    cpu = facts_of(operator(3e12), card=None)
    for model in (too_fast, unknown, cpu):
        assert (model.tflops_per_s, model.mfu_pct) == (pytest.approx(30), None)
    assert "another dtype" in gaps(too_fast)["mfu"]
    assert "Acme 9" in gaps(unknown)["mfu"]
    assert not gaps(cpu)


@pytest.mark.parametrize(("unknown_ms", "basis"), [(0.1, "counted"), (1, "at_least"), (9, None)])
def test_unknown_operators_make_a_lower_bound_and_then_none(unknown_ms, basis):
    model = facts_of(operator(1e12), operator(None, unknown_ms, "unknown"))
    assert model.flops_basis == basis
    assert (model.mfu_pct is None) == (basis is None)
    assert ("a::unknown" in gaps(model).get("flops", "")) == (basis != "counted")


def test_bounds():
    operators = operator(1e12), operator(1e9, moved=1e9), operator(1e3, ms=0.002)
    for model in (facts_of(*operators), facts_of(*operators, card=None)):
        assert list(map(model.bound, operators)) == ["compute", "memory", "launch"]


def test_like_siblings_are_merged_and_a_slow_one_stands_alone():
    times_ms = [5, 5, 40, 6]
    model = facts_of(*(operator(1, ms, module=f"Net.h.{at}.0") for at, ms in enumerate(times_ms)))
    found = [(each["name"], each["count"], each["time_pct"]) for each in model.modules]
    assert found == [("Net.h.2.0", 1, 40), ("Net.h.*.0", 3, 16)]


def test_a_long_list_of_modules_loses_no_time():
    model = facts_of(*(operator(1, 0.5, module=f"Net.part{at}x.layer") for at in range(150)))
    assert len(model.modules) <= MAX_MODULES
    assert sum(each["time_pct"] for each in model.modules) == 75
