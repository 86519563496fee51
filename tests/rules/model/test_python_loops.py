"""Python loops that one batched call could replace, and the loops that must stay."""

import pytest

JOB = """
    def tiny(x):
        compute(0.03)
        return x * 2
    class Head(nn.Module):
        def forward(self, x):
            return tiny(x)
    class Model(Net):
        def forward(self, x):
            x = super().forward(x)
            {forward}
            return x
    net = Model(2, "{device}")
    net.heads = nn.ModuleList(Head() for _ in range(64))
    net.extra = nn.ParameterList(torch.ones(2) for _ in range(64))
    batch = torch.ones(64, 8).to("{device}")
    for step in range(10):
        y = net(batch)
        {loss}
        learn(net, y)
        {after}
"""
LOOP = "MODEL_INEFFICIENT python_loop"


def run(virtual, forward="pass", loss="pass", after="pass", device="cpu"):
    def indented(code, depth):
        return code.replace("\n", "\n" + " " * depth)

    parts = {"forward": indented(forward, 12), "loss": indented(loss, 8)}
    return virtual(JOB.format(**parts, after=indented(after, 8), device=device))


PAIRS = """\
total = 0
for i in range(12):
    for j in range(i):
        total = total + tiny(y[i] - y[j])  # blame
y = total"""
AVERAGE = """\
for weight in net.extra.parameters():
    weight.data.copy_(tiny(weight.data))  # blame"""
FIXABLE = {
    "whole tensor": {"forward": "x = torch.stack([tiny(row) for row in x])  # blame"},
    "for heads": {"forward": "x = torch.cat([head(x) for head in self.heads])  # blame"},
    "torch.cdist": {"loss": PAIRS},
    "weight_decay": {"loss": "y = y + sum(tiny(p).sum() for p in net.extra.parameters())  # blame"},
    "_foreach_lerp_": {"after": AVERAGE},
}


@pytest.mark.parametrize("advice", FIXABLE)
def test_each_sort_of_loop_has_its_line_and_its_fix(virtual, advice):
    job = run(virtual, **FIXABLE[advice])
    assert (job.said, job.verdict["where"]) == ([LOOP], job.line())
    assert advice in job.verdict["fix"]
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / 2.03, rel=0.25)


@pytest.mark.parametrize(
    "forward",
    [
        "for layer in self.heads:\n    x = x + layer(x)",
        "h = x[0]\nfor row in x:\n    h = tiny(h + row)\nx = h",
        "x = torch.cat([compute(5) or chunk * 2 for chunk in x.chunk(8)])",
    ],
    ids=["layers", "a recurrence", "a few large operators"],
)
def test_a_loop_that_must_stay_or_costs_nothing(virtual, forward):
    assert run(virtual, forward).said == ["COMPUTE_BOUND"]


def test_other_work_in_the_loop_keeps_its_own_finding(virtual):
    job = run(virtual, after=f"{AVERAGE}\nprint(block(3))")
    assert sorted(job.said) == [LOOP, "RESIDUAL_HEAVY logging"]


def test_on_a_device_it_takes_the_place_of_launches_and_syncs(virtual):
    forward = "x = torch.stack([tiny(row) * row[0].item() for row in x])  # blame"
    job = run(virtual, forward, loss="y.sum().item()", device="sim")
    assert (job.said, job.verdict["where"]) == ([LOOP], job.line())


def test_a_loop_too_long_to_follow_to_its_end(virtual):
    setup = "from whyidle.probe.model import tracer; tracer.MAX_COST = 600"
    job = virtual(setup, JOB.format(**FIXABLE["whole tensor"], loss="", after="", device="cpu"))
    assert (job.said, job.verdict["where"]) == ([LOOP], job.line())


@pytest.mark.parametrize(("device", "advice"), [("cpu", None), ("sim", "F.grouped_mm")])
def test_routed_experts_are_not_taken_for_heads(virtual, device, advice):
    forward = "x = torch.cat([tiny(head(x.index_select(0, rows))) for head in self.heads])"
    setup = "net.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(64)).to(batch.device)"
    source = JOB.format(forward=forward, loss="pass", after="pass", device=device).replace(
        "    for step", f"    {setup}\n    rows = torch.arange(2).to(batch.device)\n    for step"
    )
    job = virtual(source.replace("range(10)", "range(20)").replace("Model(2,", "Model(0.2,"))
    assert (LOOP in job.said) == bool(advice)
    assert not advice or advice in job.verdict["fix"]
