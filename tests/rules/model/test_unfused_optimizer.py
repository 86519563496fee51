"""An optimizer is blamed only where it has a faster implementation that is worth an edit."""

import pytest

JOB = """
    net = Net({model_ms}, {device!r})
    net.extra = nn.ParameterList(torch.ones(64, device={device!r}) for _ in range(100))
    weights = list(net.parameters())
    {setup}
    net.optimizer = {optimizer}  # blame
    net.optimizer.load_state_dict(net.optimizer.state_dict())
    net.optimizer.register_step_pre_hook(lambda *_: net._work({update_ms}))
    for weight in net.extra:
        weight.grad = torch.ones_like(weight)
    for x in batches(12):
        net(x.to({device!r}, non_blocking=True)).sum().backward()
        {before}
        net.optimizer.step()
"""
FAULT = "MODEL_INEFFICIENT unfused_optimizer"


def job_with(optimizer, model_ms=10, update_ms=20, device="cpu", setup="", before=""):
    return JOB.format(**locals())


@pytest.mark.parametrize(
    ("optimizer", "edit", "speedup"),
    [
        ("torch.optim.AdamW(weights)", "fused=True to AdamW", 2.25),
        (
            "torch.optim.Adam(weights, foreach=True)",
            "fused=True, in place of foreach, to Adam",
            1.8,
        ),
        ("torch.optim.RMSprop(weights)", "foreach=True to RMSprop", 1.55),
    ],
)
def test_the_line_that_builds_it_is_named(virtual, optimizer, edit, speedup):
    job = virtual(job_with(optimizer))
    assert job.said == [FAULT]
    verdict = job.verdict
    assert (verdict["where"], verdict["fix"]) == (job.line(), f"Pass {edit} at {job.line()}.")
    assert verdict["speedup"] == pytest.approx(speedup, rel=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "torch.optim.Adam(weights, fused=True)"},
        {"optimizer": "torch.optim.RMSprop(weights, foreach=True)"},
        {"optimizer": "Own(weights)", "setup": "class Own(torch.optim.Adam): pass"},
        {  # The fused kernels take no sparse gradients.
            "optimizer": "torch.optim.SGD(weights, momentum=0.9)",
            "before": "weight.grad = torch.ones(64).to_sparse()",
        },
        {  # Clipping is in the optimizer's phase, and fusing leaves it as it is.
            "optimizer": "torch.optim.Adam(weights)",
            "update_ms": 0.1,
            "before": "nn.utils.clip_grad_norm_((compute(20) or w for w in weights[:1]), 1)",
        },
    ],
)
def test_a_switch_that_is_on_or_would_not_help_is_not_advised(virtual, options):
    job = virtual(job_with(**options))
    assert job.said == ["COMPUTE_BOUND"]
    assert "=True" not in job.verdict["fix"]


def test_a_small_gain_is_the_next_step_and_no_warning(virtual):
    job = virtual(job_with("torch.optim.Adam(weights)", model_ms=30, update_ms=6))
    assert job.said == ["COMPUTE_BOUND"]
    assert job.verdict["fix"].startswith(
        f"Pass fused=True to Adam at {job.line()}, for about 1.2x."
    )


def test_an_update_of_under_half_the_step_is_no_warning(virtual):
    job = virtual(job_with("torch.optim.Adam(weights)", model_ms=12, update_ms=8))
    assert job.said == ["COMPUTE_BOUND"]
    assert job.verdict["fix"].startswith("Pass fused=True")


def test_on_a_gpu_the_gain_follows_the_bytes(virtual):
    job = virtual(job_with("torch.optim.SGD(weights, momentum=0.9)", update_ms=30, device="sim"))
    assert job.said[0] == FAULT
    assert job.verdict["speedup"] == pytest.approx(40 / (10 + 30 * 5 / 8), rel=0.03)
