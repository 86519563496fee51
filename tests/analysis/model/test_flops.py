"""Folding made-up profiler events: the operators that only a GPU has, and what may be missing."""

import pytest

from whyidle.analysis.model.operators import fold_operators
from whyidle.model.operators import OperatorEvent, Scope, Stage

ENGINE = "autograd::engine::evaluate_function: "


def event(name, *shapes, depth=0, us=1.0, module=None, number=-1, **fields):
    if name.islower() and "::" not in name and not name.startswith("triton"):
        name = f"aten::{name}"
    return OperatorEvent(
        name, depth, us, Scope(module), shapes=shapes, sequence_number=number, **fields
    )


def node(name, number, depth=0):
    return [
        event(ENGINE + name, depth=depth),
        event(name, depth=depth + 1, number=number, is_a_node=True),
    ]


def fold(*events):
    operators = fold_operators(events)
    assert sum(each.ms for each in operators) == pytest.approx(sum(e.own_us for e in events) / 1000)
    return operators


HEADS_FIRST = (2, 8, 16, 4), (2, 2, 32, 4), (2, 2, 32, 4)
LENGTH_FIRST = (2, 16, 8, 4), (2, 32, 2, 4), (2, 32, 2, 4)
ATTENTION = 4 * 2 * 8 * 16 * 32 * 4
# Two bidirectional layers of 7 units over 5 inputs, for each gate.
GATE = 2 * 7 * (5 + 7) + 2 * 7 * (14 + 7)
STATE = (4, 3, 7)


@pytest.mark.parametrize(
    ("name", "shapes", "flops"),
    [
        ("_scaled_mm", [(3, 4), (4, 5), (), ()], 120),
        ("baddbmm", [(5,), (2, 3, 4), (2, 4, 5)], 240),
        ("addmv", [(3,), (3, 4), (4,)], 24),
        ("dot", [(4,), (4,)], 8),
        ("matmul", [(7, 1, 3, 4), (2, 4, 5)], 1680),
        ("_grouped_mm", [(3, 4), (6, 4, 5), (6,)], 120),
        ("_grouped_mm", [(6, 3, 4), (6, 4, 5)], 720),
        ("mkl::_mkl_linear", [(3, 4), (999, 1), (5, 4)], 120),
        ("_scaled_dot_product_cudnn_attention", HEADS_FIRST, ATTENTION),
        ("_scaled_dot_product_flash_attention_backward", [(1,), *HEADS_FIRST], 2 * ATTENTION),
        ("flash_attn::_flash_attn_forward", LENGTH_FIRST, ATTENTION),
        ("flash_attn::_flash_attn_varlen_forward", [(32, 8, 4)] * 3 + [(3,)] * 2, ATTENTION / 2),
        ("_cudnn_rnn", [(6, 3, 5), (), (), (4 * GATE + 224,), STATE, STATE], 36 * 4 * GATE),
        ("_cudnn_rnn", [(11, 5), (), (), (3 * GATE + 168,), STATE, ()], 22 * 3 * GATE),
        ("_cudnn_rnn_backward", [(6, 3, 5), (), (), (GATE,), STATE, ()], 72 * GATE),
        ("mm", [], None),
        ("convolution", [(2, 3, 8, 8), (4, 3, 3, 3)], None),
        ("triton_tem_fused_mm_0", [(3, 4)], None),
        ("triton_poi_fused_add_convolution_0", [(3, 4)], 0),
        ("my_library::kernel", [(3, 4)], None),
    ],
)
def test_formulas(name, shapes, flops):
    assert fold(event(name, *shapes))[0].flops == flops


def test_a_nest_counts_once_with_its_inner_shapes():
    operators = fold(
        event("linear", (8, 4), (6, 4)),
        event("t", (6, 4), depth=1),
        event("mm", (8, 4), (4, 6), depth=1),
        event("to", (8, 4), depth=2),
        event("_to_copy", (8, 4), depth=3),
        event("copy_", (8, 4), (8, 4), depth=4),
        event("mm", (8, 4), (4, 3), depth=2, dtype="bfloat16"),
        event("view", (8, 3)),
    )
    assert [(each.name, each.flops) for each in operators] == [
        ("aten::_to_copy", 0),
        ("aten::mm", 192),
    ]
    assert operators[1].moved_bytes == 2 * (32 + 12 + 24)


def test_a_device_s_backward_thread_may_repeat_forward_s_numbers():
    square = (4, 4), (4, 4)
    operators = fold(
        event("mm", *square, module="first", number=5),
        event("tanh", (4, 4), module="second", number=6),
        *node("TanhBackward0", 6),
        event("tanh", (4, 4), depth=2, number=5),
        event("tanh_backward", *square, depth=2),
        event(ENGINE + "MmBackward0", number=5),
        event("mm", *square, depth=1),
        event("Optimizer.step#Muon.step"),
        event("mm", *square, depth=1),
    )
    assert [(each.stage, each.scope.module) for each in operators[2:]] == [
        (Stage.RECOMPUTE, "second"),
        (Stage.BACKWARD, "second"),
        (Stage.BACKWARD, "first"),
        (Stage.OPTIMIZER, None),
    ]


def test_a_closure_s_work_is_not_the_optimizer_s():
    operators = fold(
        event("Optimizer.step#SGD.step"),
        event("relu", (4,), depth=1, number=1),
        *node("ReluBackward0", 1, depth=1),
        event("threshold_backward", (4,), depth=3),
        event("add_", (4,), depth=1),
    )
    assert [each.stage for each in operators] == [Stage.FORWARD, Stage.BACKWARD, Stage.OPTIMIZER]


def test_convolutions_with_no_arguments():
    image, small, weight, square = (2, 3, 8, 8), (2, 4, 4, 4), (4, 3, 3, 3), (4, 4, 2, 2)
    first, transposed = 2 * 32 * 108, 2 * 32 * 64
    operators = fold(
        event("convolution", image, weight),
        event("convolution", small, square),
        *node("ConvolutionBackward0", 2),
        event("convolution_backward", (2, 4, 8, 8), small, square, depth=2),
        *node("ConvolutionBackward0", 1),
        event("convolution_backward", small, image, weight, depth=2),
    )
    assert [each.flops for each in operators] == [first, transposed, 2 * transposed, first]
    assert fold(event("convolution", image, weight), event("relu", small))[0].flops == first


@pytest.mark.parametrize(("products", "recomputed"), [(2, 0), (3, 1)])
def test_a_compiled_backward_recomputes_only_what_is_too_many(products, recomputed):
    operators = fold(
        event("CompiledFunction", number=1),
        event("mm", (4, 4), (4, 4), depth=1),
        *node("CompiledFunctionBackward", 1),
        *[event("mm", (4, 4), (4, 4), depth=2)] * products,
    )
    assert sum(each.stage is Stage.RECOMPUTE for each in operators) == recomputed
    assert {each.kind.value for each in operators} == {"matmul", "fused"}


def test_a_custom_function_is_unknown_unless_it_only_calls_operators():
    def kinds(name):
        operators = fold(event(name, (4,), number=1), event("clone", (4,), depth=1))
        return [each.kind.value for each in operators]

    assert kinds("FlashAttnFunc") == ["copy", "unknown"]
    assert kinds("ReverseGradient") == ["copy"]
