"""Things that real GPU jobs do, on the simulator: hooks, loss scaling, offload and two cards."""

from dataclasses import replace

import numpy as np
import pytest
from support.jobs import PRELUDE

from whyidle.model.readings import Gpu, Series
from whyidle.readers.run.folder import read_run

UUIDS = ["GPU-11111111-aaaa-bbbb-cccc-00000000000" + last for last in "10"]  # In torch's order.


def with_utilization(job, *utils_pct):
    """Return the job with the driver's readings of sim:0 and sim:1, which NVML lists backwards."""
    origin_s = job.run.processes[0].clock_origin_unix_s
    unix_s = origin_s + np.arange(0, 5, 0.05)
    gpus = [
        Gpu(1 - at, UUIDS[at], "H100", Series(unix_s, {"util_pct": np.full(len(unix_s), pct)}))
        for at, pct in enumerate(map(float, utils_pct))
    ]
    return replace(job, run=replace(job.run, gpus=gpus))


HOOK = """
    net = Net(30, "sim")
    class Layer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        @staticmethod
        def backward(ctx, grad):
            simulator.stream.launch(0.04)
            {early}  # early
            spend({early_ms})
            return grad
    def hook(grad):
        {late}  # late
        spend({late_ms})
    net.weight.register_hook(hook)
    for x in batches(12):
        learn(net, Layer.apply(net(x.to("sim", non_blocking=True))))
"""
READS = ["grad.sum().item()", "torch.sim.synchronize()", "torch.nonzero(grad)"]


def hooked(virtual, early="pass", late="pass", early_ms=0, late_ms=0):
    return virtual(HOOK.format(early=early, late=late, early_ms=early_ms, late_ms=late_ms))


@pytest.mark.parametrize("read", READS)
def test_a_sync_in_a_hook_leaves_a_busy_device_compute_bound(virtual, read):
    job = hooked(virtual, late=read)
    assert job.said == ["COMPUTE_BOUND"]
    assert "ambiguous" not in job.verdict["evidence"]


@pytest.mark.parametrize("read", READS[:2])
@pytest.mark.parametrize("place", ["early", "late"])
def test_a_sync_in_backward_that_idles_the_device_gets_its_line(virtual, read, place):
    job = hooked(virtual, **{place: read, f"{place}_ms": 30})
    assert (job.said, job.verdict["where"]) == (["SYNC_BOUND"], job.line(f"# {place}"))
    assert "during backward" in job.verdict["evidence"]
    assert job.verdict["speedup"] == pytest.approx(100 / 70, rel=0.06)
    assert with_utilization(job, 88).said == ["COMPUTE_BOUND"]
    held = with_utilization(job, 80).verdict
    assert max(held["speedup_range"] or [held["speedup"]]) == pytest.approx(1.25)


def test_work_in_a_hook_before_its_sync_is_hidden(virtual):
    job = hooked(virtual, late="spend(30)\n        torch.sim.synchronize()")
    assert job.said == ["COMPUTE_BOUND"]


def test_a_sync_inside_a_native_backward_is_not_called_launch_bound(virtual):
    job = virtual("""
        simulator.stream.costs_s["tanh_backward"] = 0.06
        simulator._WAIT_FOR_THE_QUEUE.add("tanh_backward")
        net = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to("sim")
        net.optimizer = sgd(net)
        for x in batches(12):
            learn(net, net(x.to("sim", non_blocking=True)))
    """)
    assert job.said == ["COMPUTE_BOUND"]


def test_a_launch_bound_forecast_is_held_to_the_driver_s_idle_time(virtual):
    job = virtual("""
        net = Net(0, "sim")
        net.register_forward_hook(lambda *_: compute(30))
        for x in batches(12):
            learn(net, net(x.to("sim", non_blocking=True)))
    """)
    assert job.said == ["LAUNCH_BOUND"]
    held = with_utilization(job, 75, 0).verdict
    assert (held["kind"], held["speedup"]) == ("LAUNCH_BOUND", pytest.approx(4 / 3))
    assert max(held["speedup_range"] or [1]) <= 4 / 3 + 1e-6
    assert "LAUNCH_BOUND" not in with_utilization(job, 88, 0).said


SCALED = """
    net, scaler = Net(30, "sim"), torch.amp.GradScaler("cpu")
    scaler._scale = torch.full((), 2.0).to("sim")
    scaler._growth_tracker = torch.zeros((), dtype=torch.int32).to("sim")
    class Lion(torch.optim.Optimizer):
        add_param_group = type(net.optimizer).add_param_group
        def step(self):
            simulator.stream.launch(0.001)
    {setup}
    for x in batches(20):
        spend(10)
        loss = net(x.to("sim", non_blocking=True)).sum()
        (loss * scaler._scale).backward()
        scaler.step(net.optimizer)  # blame
        scaler.update()
        {after}
"""


def test_grad_scaler_s_own_sync_is_cured_by_a_fused_optimizer(virtual):
    job = virtual(SCALED.format(setup="", after=""))
    assert (job.said[0], job.verdict["where"]) == ("SYNC_BOUND", job.line())
    assert "GradScaler" in job.verdict["evidence"]
    assert job.verdict["fix"].startswith("Pass fused=True to SGD")
    fused = "net.optimizer = torch.optim.SGD(net.parameters(), lr=0, fused=True)"
    fixed = virtual(SCALED.format(setup=fused, after=""))
    assert fixed.said == ["COMPUTE_BOUND"]
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / fixed.step_ms, rel=0.03)


def test_an_optimizer_that_cannot_fuse_is_told_of_bf16_and_of_the_next_sync(virtual):
    lion = "net.optimizer = Lion(net.parameters(), {})"
    job = virtual(SCALED.format(setup=lion, after="loss.item()  # next"))
    assert job.verdict["where"] == job.line()
    assert job.line("# next") in job.verdict["evidence"]
    assert "bfloat16" in job.verdict["fix"]
    job.run.processes[0].compute_capability = 7
    assert "bfloat16" not in job.verdict["fix"]


UPDATING = """
    net = Net(60, "sim")
    class Own(torch.optim.Optimizer):
        def step(self):
            compute({update_ms})
    optimizer = Own({weights}, {{}})
    for x in batches(12):
        net(x.to("sim", non_blocking=True)).sum().backward()
        {download}
        optimizer.step()  # blame
"""
ON_THE_CPU = "[nn.Parameter(torch.ones(8))]"


@pytest.mark.parametrize(
    ("weights", "download"),
    [(ON_THE_CPU, "torch.sim.synchronize()"), ("net.parameters()", "net.weight.grad.cpu()")],
)
def test_an_optimizer_on_the_cpu(virtual, weights, download):
    job = virtual(UPDATING.format(weights=weights, download=download, update_ms=150))
    assert (job.said, job.verdict["where"]) == (["OPTIMIZER_BOUND on_cpu"], job.line())
    assert job.verdict["speedup"] == pytest.approx(210 / 60, rel=0.03)


def test_a_cpu_update_that_the_queue_hides_costs_nothing(virtual):
    job = virtual(UPDATING.format(weights=ON_THE_CPU, download="", update_ms=40))
    assert job.said == ["COMPUTE_BOUND"]


def test_an_update_of_many_small_kernels_is_launch_bound_at_its_line(virtual):
    job = virtual(UPDATING.format(weights="net.parameters()", download="", update_ms=200))
    assert (job.said, job.verdict["where"]) == (["LAUNCH_BOUND"], job.line())
    assert "_foreach" in job.verdict["fix"]


TWO_CARDS = """
    second = simulator.add_card()
    second.depth = simulator.stream.depth = 8
    def run(stream, kernels):
        for _ in range(kernels):
            compute({launch_ms})
            stream.launch({kernel_s})
    encoder = nn.Linear(8, 8).to("sim").requires_grad_(False)
    encoder.register_forward_hook(lambda *_: run(simulator.stream, {encoder_kernels}))
    net = nn.Linear(8, 8).to("sim:1")
    net.register_forward_hook(lambda *_: run(second, 10))
    net.weight.register_hook(lambda grad: run(second, 20))
    net.optimizer = sgd(net)
    for x in batches(12):
        learn(net, net(encoder(x.to("sim", non_blocking=True)).to("sim:1")))
    second.drain()
"""


def test_the_clock_follows_the_card_that_trains(virtual):
    job = virtual(TWO_CARDS.format(launch_ms=0.02, kernel_s=0.003, encoder_kernels=2))
    assert job.said == ["COMPUTE_BOUND"]
    assert job.run.processes[0].device == "sim:1"
    assert "ambiguous" not in job.verdict["evidence"]
    assert job.report["steps"]["phases_ms"]["backward"] == pytest.approx(60, abs=0.5)
    assert with_utilization(job, 7, 99).said[0] == "COMPUTE_BOUND"


def test_an_encoder_that_is_only_left_out_of_the_optimizer_loses_the_clock_too(virtual):
    source = TWO_CARDS.format(launch_ms=0.02, kernel_s=0.003, encoder_kernels=2)
    source = source.replace(".requires_grad_(False)", "").replace(
        '.to("sim:1")))', '.detach().to("sim:1")))'
    )
    job = virtual(source)
    assert (job.said, job.run.processes[0].device) == (["COMPUTE_BOUND"], "sim:1")
    assert job.step_ms == pytest.approx(90, abs=0.5)


def test_on_two_cards_only_the_driver_can_show_slow_launches(virtual):
    job = virtual(TWO_CARDS.format(launch_ms=1, kernel_s=1e-5, encoder_kernels=40))
    assert job.said == ["COMPUTE_BOUND"]
    assert "ambiguous" in job.verdict["evidence"]
    assert with_utilization(job, 2, 3).said[0] == "LAUNCH_BOUND"
    assert "LAUNCH_BOUND" not in with_utilization(job, 95, 3).said


def test_a_host_that_waits_for_a_stream_with_no_events_is_not_launch_bound(virtual):
    job = virtual("""
        other = simulator.Stream()
        other.clock, other.depth = simulator.stream.clock, 2
        net = Net(1, "sim")
        net.register_forward_hook(lambda *_: [other.launch(0.003) for _ in range(10)] and None)
        for x in batches(12):
            learn(net, net(x.to("sim", non_blocking=True)))
    """)
    assert job.said == ["COMPUTE_BOUND"]
    assert "ambiguous" in job.verdict["evidence"]


def test_a_job_with_a_pluggable_allocator_still_runs_on_its_gpu(project, scripts):
    source = """
        from support import simulator
        simulator.plug_in_an_allocator()
        optimizer = sgd(model.to("sim"))
        for x in batches(5):
            model(x.to("sim")).sum().backward()
            optimizer.step()
    """
    script = project.write(PRELUDE, source)
    scripts.ask(project.path, script=str(script))
    (process,) = read_run(project.path).processes
    assert (process.device, process.gpu_uuids) == ("sim:0", [UUIDS[0].removeprefix("GPU-")])
    assert list(process.failed_hooks) == ["device memory"]
