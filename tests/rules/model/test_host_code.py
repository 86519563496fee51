"""NumPy and plain Python inside the model, and what only looks like them."""

import pytest

# A call into native code leaves no frame, and nor does the virtual clock.
IN_FORWARD = """
    import math, types
    np = types.SimpleNamespace(sin=compute, sqrt=math.sqrt)
    math = types.SimpleNamespace(sin=spend)
    class Model(Net):
        def forward(self, x):
            {line}  # blame
            return super().forward(x)
    net = Model(30, "{device}")
    for x in batches(12):
        learn(net, net(x.to("{device}", non_blocking=True)))
"""


def in_forward(virtual, line, device="cpu"):
    return virtual(IN_FORWARD.format(line=line, device=device))


@pytest.mark.parametrize(
    ("line", "library"),
    [("np.sin(30)", "NumPy"), ("[math.sin(i * 0 + 10) for i in range(3)]", "plain Python")],
)
def test_a_table_that_is_built_in_every_call(virtual, line, library):
    job = in_forward(virtual, line)
    assert (job.said, job.verdict["where"]) == (["MODEL_INEFFICIENT host_code"], job.line())
    assert library in job.verdict["headline"]
    assert "register_buffer" in job.verdict["fix"]
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.02)


@pytest.mark.parametrize(
    "line", ["(compute(30) or x) / np.sqrt(4)", "[compute(10) for _ in range(3)]"]
)
def test_operators_beside_numpy_are_the_models(virtual, line):
    assert in_forward(virtual, line).said == ["COMPUTE_BOUND"]


def test_on_a_device_only_its_idle_time_counts(virtual):
    assert in_forward(virtual, "np.sin(20)", "sim").said == ["COMPUTE_BOUND"]
    job = in_forward(virtual, "x.cpu(); np.sin(20)", "sim")
    assert (job.said, job.verdict["where"]) == (["MODEL_INEFFICIENT host_code"], job.line())
    assert "on the GPU" in job.verdict["fix"]
    assert job.verdict["speedup"] == pytest.approx(50 / 30, rel=0.1)


@pytest.mark.parametrize(("ms", "said"), [(20, "SYNC_BOUND"), (90, "MODEL_INEFFICIENT host_code")])
def test_a_needless_sync_is_to_blame_if_kernels_would_hide_the_code(virtual, ms, said):
    line = f"bool(x.any()); np.sin({ms}); bool(x.any())"
    assert in_forward(virtual, line, "sim").said[0] == said


def test_a_library_in_the_loss_and_in_backward_but_not_in_a_metric(virtual):
    job = virtual("""
        from whyidle.probe.stacks import frames
        frames.declare_library("/scipy/", "scipy/")
        exec(compile("def solve(ms): compute(ms)", "/scipy/optimize.py", "exec"))
        class Solve(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            @staticmethod
            def backward(context, gradient):
                solve(30)  # backward
                return gradient
        def matched(y):
            solve(40)  # loss
            return Solve.apply(y.detach().numpy().sum() * y).sum()
        def accuracy(y):
            solve(30)
        net = Net(30)
        for x in batches(12):
            y = net(x)
            loss = matched(y)
            score = accuracy(y)
            loss.backward()
            net.optimizer.step()
    """)
    found = [each for each in job.report["findings"] if each["cause"] == "host_code"]
    assert {each["where"] for each in found} == {job.line("# loss"), job.line("# backward")}
    (in_the_loss,) = (each for each in found if each["where"] == job.line("# loss"))
    assert ("SciPy" in in_the_loss["headline"], in_the_loss["basis"]) == (True, "bounded")
