"""The sampled steps: what they measure, and that the job cannot tell that they were taken."""

import sys
from collections import Counter

import numpy as np
import pytest
from support.jobs import PRELUDE, need_the_simulator

from whyidle.analysis.facts import Facts
from whyidle.analysis.sources import Sources
from whyidle.analysis.steps.sampling_cost import slowed_by_sampling

PLANTED = """
    class Costs(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, forward_ms, backward_ms):
            ctx.ms = backward_ms
            work(forward_ms)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            work(ctx.ms)
            return gradient, None, None

    class Layer(nn.Linear):
        def __init__(self, *costs_ms):
            super().__init__(8, 8)
            self.costs_ms = costs_ms

        def forward(self, x):
            return Costs.apply(super().forward(x), *self.costs_ms)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(3, 5), Layer(20, 40)])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))
"""


def profile_of(job):
    return Facts(Sources(run=job.run)).model.profile


def flops_of(job):
    return sum(each.flops or 0 for each in profile_of(job).operators)


def ms_by_module(job):
    totals = Counter()
    for each in profile_of(job).scopes:
        totals[each.scope.module, each.stage.value] += each.ms
    return {key: round(ms, 1) for key, ms in totals.items() if ms >= 0.1}


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_planted_costs_come_back_by_module_forward_and_backward(virtual, device):
    work = "work = compute"
    if device == "sim":
        need_the_simulator()
        work = "def work(ms): compute(0.001), simulator.stream.launch(ms / 1000)"
    job = virtual(
        work,
        PLANTED,
        f"""
        net = Model().to("{device}")
        optimizer = sgd(net)
        x = torch.ones(4, 8).to("{device}")
        for _ in range(10):
            for _ in range(2):
                net(x).sum().backward()
            optimizer.step()
        assert sys.gettrace() is None and not simulator.stream.synchronize_calls
        """,
    )
    assert ms_by_module(job) == {
        ("Model.layers.0", "forward"): 6,
        ("Model.layers.0", "backward"): 10,
        ("Model.layers.1", "forward"): 40,
        ("Model.layers.1", "backward"): 80,
    }
    # The first layer's input needs no gradient.
    assert flops_of(job) == 2 * 5 * (2 * 4 * 8 * 8)


LOOPS = {
    "a closure": """
        def closure():
            loss = net(x).sum()
            loss.backward()
            return loss
        for _ in range(8):
            optimizer.step(closure)
    """,
    "forward() called directly": """
        for _ in range(8):
            net.forward(x).sum().backward()
            optimizer.step()
    """,
    "another thread, which ends in a sampled step": """
        import threading
        def train():
            for _ in range(5):
                net(x).sum().backward()
                optimizer.step()
        thread = threading.Thread(target=train)
        thread.start(), thread.join()
    """,
    "validation after each step": """
        for _ in range(12):
            net.train()(x).sum().backward()
            optimizer.step()
            if _ % 4 == 3:
                with torch.no_grad():
                    [net.eval()(x) for _ in range(6)]
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_any_loop_gets_the_same_modules_and_flops(virtual, loop):
    start = "work = compute\nnet = Model()\noptimizer = sgd(net)\nx = torch.ones(4, 8)"
    job = virtual(PLANTED, start, LOOPS[loop])
    assert ms_by_module(job)["Model.layers.1", "backward"] == 40
    assert flops_of(job) == 5 * (2 * 4 * 8 * 8)
    assert not profile_of(job).is_from_module_shapes


def test_a_job_with_no_modules_is_counted_too(virtual):
    job = virtual("""
        weight = torch.ones(8, 8, requires_grad=True)
        for _ in range(10):
            compute(5)
            (torch.ones(4, 8) @ weight).sum().backward()
            weight.data -= weight.grad
    """)
    assert job.report["model"]["flops_per_step"] == 2 * (2 * 4 * 8 * 8)


def test_a_step_with_too_many_operators_is_counted_from_its_modules(virtual):
    job = virtual("""
        class Long(nn.Linear):
            def forward(self, x):
                compute(5)
                for _ in range(30_000):
                    pass
                return super().forward(x)
        net = nn.Sequential(nn.Linear(8, 8), Long(8, 8))
        for _ in range(8):
            net(torch.ones(4, 8)).sum().backward()
        assert sys.gettrace() is None
    """)
    assert not any("operators" in note for note in job.run.processes[0].notes("model_sample"))
    assert job.report["model"]["flops_basis"] == "at_least"


UNDISTURBED = """
    import warnings
    from torch.utils.checkpoint import checkpoint
    warnings.simplefilter("ignore")

    def train(forward, steps=8, after=lambda step: None):
        net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 8))
        optimizer = sgd(net)
        for step in range(steps):
            forward(net, torch.randn(4, 8, requires_grad=True)).prod().backward()
            optimizer.step()
            after(step)
        print([each.sum().item() for each in net.parameters()], torch.rand(1), not sys.gettrace())

    train(lambda net, x: checkpoint(net, x, use_reentrant=False).cumprod(0))

    def fork(step):
        if not os.fork():
            os._exit(sys.gettrace() is not None or torch._C._autograd._profiler_enabled())
        print(os.wait()[1])
    train(nn.Module.__call__, after=fork)

    def fail_once(net, x, steps=iter(range(99))):
        if next(steps) == 4:
            try:
                net(torch.ones(3))
            except RuntimeError as error:
                print(error)
        return net(x)
    train(fail_once)

    lines = []
    def debugger(frame, event, _):
        lines.append(event)
    sys.settrace(debugger)
    train(nn.Module.__call__, after=lambda step: print(sys.gettrace() is debugger))
    sys.settrace(None)

    # Its fast path makes nested tensors, which the profiler would print warnings about.
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    mask = torch.arange(4) > torch.tensor([[1], [2]])
    with torch.no_grad():
        for step in range(8):
            encoder(torch.ones(2, 4, 8), src_key_padding_mask=mask if step > 3 else None)

    def profile(step):
        if step == 4:
            with torch.autograd.profiler.profile() as profiler:
                torch.ones(2) + 1
            print([event.name for event in profiler.function_events])
    os.environ["KINETO_LOG_LEVEL"] = "6"
    train(nn.Module.__call__, after=profile)
"""


def test_the_job_prints_the_same_whatever_it_does_in_a_sampled_step(project):
    project.write(PRELUDE, UNDISTURBED)
    bare = project.call(sys.executable, "train.py")
    assert bare.returncode == 0, bare.stderr
    summary = project.record("train.py")
    assert project.result.stdout == bare.stdout
    assert "Exception" not in project.result.stderr
    assert "Leaked" not in project.result.stderr
    assert "hook_failed" not in [gap["id"] for gap in summary["not_measured"]]


def test_only_a_step_that_sampling_slowed_is_left_out():
    edges_us = np.arange(11) * 10_000
    timed = np.arange(10) > 0
    cheap = (30_000, 39_000, 100)
    costly = (40_000, 49_000, 5_000)
    outside_us = np.zeros(10)
    slowed = slowed_by_sampling(edges_us, timed, [cheap, costly], outside_us)
    assert np.flatnonzero(slowed).tolist() == [4]
    few = timed & (np.arange(10) // 3 == 1)
    assert not slowed_by_sampling(edges_us, few, [costly], outside_us).any()
    outside_us[4] = 20_000  # A checkpoint, which no other step would show.
    assert not slowed_by_sampling(edges_us, timed, [costly], outside_us).any()


def test_a_teacher_and_its_student_each_get_one_window(virtual):
    job = virtual("""
        teacher = nn.Linear(8, 16)
        student = nn.Linear(8, 8)
        optimizer = sgd(student)
        for _ in range(12):
            compute(5)
            with torch.no_grad():
                teacher(torch.ones(4, 8))
            student(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """)
    notes = job.run.processes[0].notes("model_sample")
    assert ["operators" in note for note in notes] == [False, False, True, True]
    assert flops_of(job) == 2 * 4 * 8 * 16 + 2 * (2 * 4 * 8 * 8)
