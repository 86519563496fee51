"""A switch is raised only where the run shows that it matters."""

import numpy as np
import pytest

from whyidle.analysis.rank_facts import RankFacts
from whyidle.model.readings import Gpu, Series

ON_A_CARD = """
    simulator.card["major"] = 8
    simulator.count_memory()
    {switch}
    net = Net({ms}, "sim")
    for step, x in enumerate(batches(40)):
        {turn}
"""
TURN = 'learn(net, net(x.to("sim", non_blocking=True)))'
TF32 = 'torch.set_float32_matmul_precision("high")'


def on_a_card(switch="", turn=TURN, ms=30, convolves=False):
    source = ON_A_CARD.format(switch=switch, turn=turn, ms=ms)
    return (
        source.replace('"sim")\n', '"sim"); net.c = nn.Conv1d(1, 1, 1)\n', 1)
        if convolves
        else source
    )


@pytest.mark.parametrize(
    ("options", "raised"),
    [
        ({}, True),
        ({"switch": TF32}, False),
        ({"switch": "torch.backends.cuda.matmul.allow_tf32 = True"}, False),
        ({"turn": f'with torch.autocast("cpu"): {TURN}'}, False),
        ({"switch": "simulator.card['major'] = 6"}, False),
        ({"turn": f"{TURN}; spend(100)"}, False),  # The GPU is not what the step waits for.
    ],
)
def test_full_precision(virtual, options, raised):
    job = virtual(on_a_card(**options))
    assert ("FULL_PRECISION" in job.said) == raised
    if raised:
        assert [found["severity"] for found in job.report["findings"]] == ["info", "info"]


def test_convolutions_are_not_offered_the_tf32_that_they_have(virtual):
    for convolves in (False, True):
        found = virtual(on_a_card(convolves=convolves)).report["findings"]
        [fix] = [each["fix"] for each in found if each["kind"] == "FULL_PRECISION"]
        assert ("matmul_precision" in fix) != convolves


def test_cudnn_benchmark_off_for_fixed_shapes(virtual):
    assert "CUDNN_BENCHMARK off" in virtual(on_a_card(TF32, convolves=True)).said
    assert virtual(on_a_card(TF32)).said == ["COMPUTE_BOUND"]
    varying = 'learn(net, net(torch.ones(1 + step, 8).to("sim")))'
    assert virtual(on_a_card(TF32, varying, convolves=True)).said == ["COMPUTE_BOUND"]


@pytest.mark.parametrize(
    ("search_ms", "said"), [(90, "CUDNN_BENCHMARK varying_shapes"), (0, "COMPUTE_BOUND")]
)
def test_cudnn_benchmark_on_for_varying_shapes(virtual, search_ms, said):
    switch = f"{TF32}; torch.backends.cudnn.benchmark = True"
    turn = f"net.ms = 30 + {search_ms} * (step % 2 == 0); "
    turn += 'learn(net, net(torch.ones(1 + step // 2, 8).to("sim")))'
    assert virtual(on_a_card(switch, turn, convolves=True)).said == [said]


@pytest.mark.parametrize(("rows", "advice"), [("4", "CUDA graphs"), ("1 + step", "dynamic=True")])
def test_a_launch_bound_step_with_memory_to_spare(virtual, rows, advice):
    switch = "Net._work = lambda self, ms: [compute(ms), simulator.stream.launch(1e-6)] and None"
    job = virtual(on_a_card(switch, f'learn(net, net(torch.ones({rows}, 8).to("sim")))'))
    assert job.said == ["LAUNCH_BOUND", "SMALL_BATCH"]
    assert advice in job.verdict["fix"]
    job.run.processes[0].device_total_bytes = 1000
    assert "SMALL_BATCH" not in job.said


@pytest.mark.parametrize(
    ("util_pct", "raised"), [(0, True), (30, True), (99, False), (None, False)]
)
def test_a_small_batch_goes_by_the_utilization(virtual, monkeypatch, util_pct, raised):
    monkeypatch.setattr(RankFacts, "gpu_util_pct", util_pct)
    assert ("SMALL_BATCH" in virtual(on_a_card(TF32)).said) == raised


def test_launch_blocking_counts_only_on_a_device(virtual):
    switch = 'os.environ["CUDA_LAUNCH_BLOCKING"] = "1"'
    assert virtual(on_a_card(switch)).said[0] == "DEBUG_MODE launch_blocking"
    assert virtual(on_a_card(switch).replace('"sim"', '"cpu"')).said == ["COMPUTE_BOUND"]


@pytest.mark.parametrize(
    "switch",
    ["torch.autograd.set_detect_anomaly(True)", "torch.autograd.detect_anomaly().__enter__()"],
)
def test_anomaly_detection(real, switch):
    job = real(f"""
        {switch}  # blame
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(60)))
        optimizer = sgd(model)
        for x in batches(40):
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()
    """)
    assert (job.said[0], job.verdict["where"]) == ("DEBUG_MODE anomaly_detection", job.line())


def card(index, util_pct, uuid=None):
    return Gpu(index, uuid, "card", Series(np.arange(3.0), {"util_pct": np.full(3, util_pct)}))


def test_an_unused_gpu(virtual):
    job = virtual(on_a_card().replace('"sim"', '"cpu"'))
    job.run.processes[0].visible_gpus = None
    job.run.gpus = [card(0, 0)]
    assert job.verdict["kind"] == "GPU_UNUSED"
    job.run.gpus = [card(0, 90)]  # Someone else's.
    assert job.said == ["COMPUTE_BOUND"]


def test_a_spare_gpu(virtual):
    job = virtual(on_a_card(TF32))
    (process,) = job.run.processes
    process.visible_gpus = None
    job.run.gpus = [card(0, 0), card(1, 99, process.gpu_uuids[0])]
    assert job.said == ["COMPUTE_BOUND", "GPU_UNUSED spare_gpu"]
    process.visible_gpus = "1"
    assert job.said == ["COMPUTE_BOUND"]
