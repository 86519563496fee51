"""Answers that are true in part, and would mislead if they came first or alone."""

from test_neighbours import NEIGHBOURS, crowded, shared

from whyidle.analysis.stacks.hotspots import name_of
from whyidle.model import kinds
from whyidle.model.claims import Baseline, Claim, Gain
from whyidle.model.stack import Frame
from whyidle.rules.engine import assess
from whyidle.rules.order import in_order


def test_a_leak_leads_neighbours_unless_it_is_harmless():
    step = Baseline(100)
    others = Claim(kinds.CPU_CONTENTION, "", "", (), "neighbours", gain=Gain(60))
    for urgency, leads in (("critical", True), ("warning", True), ("info", False)):
        leak = assess(Claim(kinds.MEMORY_CREEP, "", "", (), "host", urgency=urgency), None)
        assert (in_order([assess(others, step), leak])[0] is leak) == leads


def test_free_cores_are_not_promised_to_help_beside_a_busy_thread(virtual):
    job = shared(crowded(virtual), running=1, waiting=1)
    assert job.said == [NEIGHBOURS]
    assert job.verdict["speedup"] is None
    assert "this job use 0.5 cores" in job.verdict["evidence"]


def test_a_library_function_is_named_past_its_decorators():
    main = Frame("<module>", file="train.py", line=3)
    wrapper = Frame("deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func", "transformers.utils")
    no_grad = Frame("context_decorator.<locals>.decorate_context", "torch.utils._contextlib")
    generate = Frame("GenerationMixin.generate", "transformers.generation.utils")
    assert name_of((main, wrapper, no_grad, generate)) == "transformers.GenerationMixin.generate"
