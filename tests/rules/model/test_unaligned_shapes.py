"""16-bit products of sizes that are no multiple of 8."""

import pytest
from support.profiles import SCOPE, claims, operator, profile_of

from whyidle.model.claims import Claim, Gain
from whyidle.model.kinds import LAUNCH_BOUND
from whyidle.model.operators import Stage
from whyidle.rules.model.alignment import unaligned_shapes


def layer(rows=16384, inputs=768, outputs=50257, tflops_per_s=110, **options):
    """A linear layer's product, and the two of its backward."""
    options["ms"] = 2 * rows * inputs * outputs / tflops_per_s / 1e9
    return [
        operator("mm", (rows, inputs), (inputs, outputs), **options),
        operator("mm", (rows, outputs), (outputs, inputs), stage=Stage.BACKWARD, **options),
        operator("mm", (outputs, rows), (rows, inputs), stage=Stage.BACKWARD, **options),
    ]


def test_a_vocabulary_is_padded_to_a_multiple_of_64():
    (claim,) = claims(unaligned_shapes, profile_of(layer(), 100))
    assert "resize_token_embeddings(50304)" in claim.fixes[0].text
    assert claim.where == SCOPE.where
    assert claim.gain.ms == pytest.approx(34.5 * (1 - 110 / (0.65 * 989.4)), rel=0.01)
    assert claim.gain.least_ms < claim.gain.ms < claim.gain.most_ms < 34.5
    assert claims(unaligned_shapes, profile_of(layer(), 550))
    assert not claims(unaligned_shapes, profile_of(layer(), 600))


def test_a_card_that_is_not_known_is_judged_by_the_jobs_aligned_products():
    aligned = layer(outputs=3072, tflops_per_s=60)
    slow = profile_of([*aligned, *layer(tflops_per_s=30)], 140, "NVIDIA A10G")
    assert claims(unaligned_shapes, slow)
    as_fast = profile_of([*aligned, *layer(tflops_per_s=55)], 80, "NVIDIA A10G")
    assert not claims(unaligned_shapes, as_fast)


def test_a_product_with_two_odd_sizes_is_counted_once():
    operators = layer(inputs=1023, outputs=2730)
    time_ms = sum(each.ms for each in operators)
    (claim,) = claims(unaligned_shapes, profile_of(operators, 2 * time_ms))
    assert "1023 to 1024" in claim.fixes[0].text
    assert "2730 to 2752" in claim.fixes[0].text
    assert claim.gain.most_ms < time_ms


@pytest.mark.parametrize(
    "profile",
    [
        profile_of(layer(rows=16383, outputs=50304), 40),
        profile_of(layer(dtype="float32"), 40),
        profile_of(layer(), 40, card=None),
        profile_of(layer(), 40, "A card of next year"),
        profile_of(layer(), 40, "AMD Instinct MI300X"),
        profile_of(layer(tflops_per_s=210), 20, "NVIDIA A100-SXM4-80GB"),
        profile_of(layer(rows=64, outputs=10, tflops_per_s=0.01), 0.4),
        profile_of(layer(scope=SCOPE._replace(is_compiled=True)), 40),
    ],
    ids=["odd batch", "float32", "cpu", "unknown card", "amd", "fast anyway", "tiny", "compiled"],
)
def test_sizes_that_cost_nothing_known_get_no_warning(profile):
    assert not claims(unaligned_shapes, profile)


def test_faster_kernels_do_not_help_a_gpu_that_waits_for_launches():
    launches = Claim(LAUNCH_BOUND, "", "", (), gain=Gain(30))
    assert not claims(unaligned_shapes, profile_of(layer(), 100), after=[launches])
