"""The device clock, against exact truth on the simulator and against the dials on real CUDA."""

import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import environment, kinds, need_the_simulator, phases
from support.workload import Workload, Workloads

from whyidle.pipeline import report_on

MODEL_PHASES = ("forward", "backward", "optimizer")
TINY_KERNELS = (100, 0.1, 0.002)


def serve(device, tmp_path_factory):
    server = Workloads(device, environment())

    def run(workload):
        folder = tmp_path_factory.mktemp("workload")
        truth = server.run(workload, folder)
        return report_on(folder), truth

    yield run
    server.close()


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    need_the_simulator()
    for run in serve("sim", tmp_path_factory):
        yield functools.lru_cache(maxsize=2)(run)  # The simulator repeats itself exactly.


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    yield from serve("cuda", tmp_path_factory)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A function that runs a workload, and how many milliseconds it may be off by."""
    if request.param == "sim":
        return request.getfixturevalue("simulate"), 0.1
    return request.getfixturevalue("on_cuda"), 3


# The model takes 32 ms unless a scenario says otherwise.
SCENARIOS = {
    "a loader hidden by queued work": (Workload(input_ms=20), "COMPUTE_BOUND", 32, {"input": 0}),
    "a blocking copy absorbs the queue": (
        Workload(input_ms=20, copy_ms=1, blocking_copy=True),
        "COMPUTE_BOUND",
        33,
        {"input": 0, "h2d": 1},
    ),
    "a sync exposes the loader": (
        Workload(input_ms=20, sync=True),
        "SYNC_BOUND INPUT_BOUND",
        52,
        {"input": 20},
    ),
    "a loader slower than the model": (
        Workload(input_ms=50),
        "INPUT_BOUND",
        50.24,
        {"input": 18.2},
    ),
    "a slow copy": (Workload(copy_ms=16, blocking_copy=True), "H2D_BOUND", 48, {"h2d": 16}),
    "logging hidden by queued work": (
        Workload(residual_ms=20),
        "COMPUTE_BOUND",
        32,
        {"residual": 0},
    ),
    "logging after a sync": (
        Workload(residual_ms=20, sync=True),
        "RESIDUAL_HEAVY SYNC_BOUND",
        52,
        {"residual": 20},
    ),
    "a sync that costs nothing": (Workload(sync=True), "COMPUTE_BOUND", 32, {"residual": 0}),
    "a sync that ends a heavy forward": (
        Workload(forward=(10, 0.01, 6), sync_in_forward=True),
        "COMPUTE_BOUND",
        82,
        {"forward": 60},
    ),
    "small costs that one sync exposes": (
        Workload(input_ms=5, residual_ms=6, sync=True),
        "SYNC_BOUND",
        43,
        {"input": 5, "residual": 6},
    ),
    "several small costs": (
        Workload(input_ms=5, copy_ms=5, sync=True),
        "BALANCED",
        42,
        {"input": 5, "h2d": 5},
    ),
    "a queue that never empties": (Workload(steps=150), "COMPUTE_BOUND", 32, {"backward": 20}),
    "a captured graph": (Workload(graph=True), "COMPUTE_BOUND", 32, {"forward": 32}),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_only_exposed_time_is_blamed(device, name):
    run, tolerance_ms = device
    workload, verdict, step_ms, phases_ms = SCENARIOS[name]
    summary, _ = run(workload)
    assert kinds(summary) == verdict.split()
    assert summary["steps"]["count"] == workload.steps
    assert summary["steps"]["clock"] == "device"
    assert summary["steps"]["time_ms"]["mean"] == pytest.approx(step_ms, abs=tolerance_ms)
    for phase, time_ms in phases_ms.items():
        assert phases(summary)[phase] == pytest.approx(time_ms, abs=tolerance_ms)
    assert "ambiguous" not in str(summary)


def test_kernels_shorter_than_their_launches_are_launch_bound(device):
    summary, _ = device[0](Workload(**dict.fromkeys(MODEL_PHASES, TINY_KERNELS)))
    assert kinds(summary) == ["LAUNCH_BOUND"]


def test_a_small_lag_is_called_ambiguous(device):
    neck_and_neck = (20, 0.5, 0.45)
    summary, _ = device[0](Workload(**dict.fromkeys(MODEL_PHASES, neck_and_neck)))
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert "ambiguous" in summary["verdict"]["evidence"]
    assert "idle time inside the model" in [gap["what"] for gap in summary["not_measured"]]


def long_run(phase, **dials):
    """Each step takes three seconds."""
    return Workload(glue_ms=0.05, residual_ms=0.05, **dict.fromkeys(MODEL_PHASES, phase), **dials)


@pytest.mark.parametrize("drift", [-2e-4, 2e-4])
def test_drifting_clocks_do_not_hide_a_starved_device(simulate, drift):
    summary, _ = simulate(long_run((10, 100, 0.005), steps=300, drift=drift))
    assert kinds(summary) == ["LAUNCH_BOUND"]


@pytest.mark.parametrize("drift", [-2e-4, 2e-4])
def test_a_starved_device_whose_last_kernel_outlasts_the_pause_is_never_called_busy(
    simulate, drift
):
    summary, _ = simulate(long_run((10, 100, 1), steps=300, drift=drift))
    assert kinds(summary) == ["LAUNCH_BOUND"] or "ambiguous" in summary["verdict"]["evidence"]


@pytest.mark.parametrize("drift", [-2e-4, 2e-4])
def test_pending_events_anchor_a_device_that_never_idles(simulate, drift):
    summary, _ = simulate(long_run((40, 0.01, 25), steps=2000, drift=drift, queue_depth=64))
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert "ambiguous" not in summary["verdict"]["evidence"]


@pytest.mark.parametrize("drift", [-2e-4, 0, 2e-4])
def test_a_short_steady_lag_is_not_mistaken_for_drift(simulate, drift):
    summary, _ = simulate(long_run((40, 0.01, 25), steps=600, drift=drift, queue_depth=8))
    assert kinds(summary) == ["COMPUTE_BOUND"]


def test_a_full_launch_queue_is_compute_bound(simulate):
    summary, _ = simulate(Workload(queue_depth=16, **dict.fromkeys(MODEL_PHASES, (200, 0.01, 0.2))))
    assert kinds(summary) == ["COMPUTE_BOUND"]
    assert "ambiguous" not in summary["verdict"]["evidence"]


def true_phases_ms(truth, steps):
    """A phase owns the kernels that it launched, and the idle time that the host spent in it."""
    starts, stops = np.array(truth["kernels"]).T
    busy, idle = {}, {}
    for step, phase, began, ended, first, last in truth["diary"]:
        if step in steps:
            overlap = (np.minimum(ended, stops) - np.maximum(began, starts)).clip(0).sum()
            busy[phase] = busy.get(phase, 0) + (stops - starts)[first:last].sum()
            idle[phase] = idle.get(phase, 0) + ended - began - overlap
    return ({phase: s * 1000 / len(steps) for phase, s in part.items()} for part in (busy, idle))


def milliseconds(most):
    return st.one_of(st.just(0), st.floats(0.1, most))


phase_costs = st.tuples(st.integers(1, 25), st.floats(0.01, 1), st.floats(0.005, 2))
workloads = st.builds(
    Workload,
    steps=st.just(12),
    input_ms=milliseconds(60),
    copy_ms=milliseconds(15),
    blocking_copy=st.booleans(),
    forward=phase_costs,
    backward=phase_costs,
    optimizer=phase_costs,
    sync=st.booleans(),
    sync_in_forward=st.booleans(),
    residual_ms=milliseconds(30),
    queue_depth=st.sampled_from([8, 64, 1024]),
)


@pytest.mark.parametrize("count", [40, pytest.param(150, marks=pytest.mark.slow)])
def test_any_workload_matches_the_truth(simulate, count):
    settings(max_examples=count)(given(workload=workloads)(matches_the_truth))(simulate)


def matches_the_truth(simulate, workload):
    summary, truth = simulate(workload)
    steps = summary["steps"]
    busy, idle = true_phases_ms(truth, range(steps["warmup_count"], workload.steps))
    step_ms = steps["time_ms"]["mean"]
    tolerance_ms = 0.001 * step_ms + 0.005  # The allowance for drift, and whole microseconds.

    assert steps["count"] == workload.steps
    assert sum(phases(summary).values()) == pytest.approx(step_ms)
    assert phases(summary) == pytest.approx({p: busy[p] + idle[p] for p in busy}, abs=tolerance_ms)
    assert truth["synchronize_calls"] == 0
    # A sampled backward pass records on the autograd engine's thread, which Python did not start.
    assert set(truth["event_threads"]) - {"Dummy-1"} == {"MainThread"}

    idle_in_model = sum(idle[p] for p in MODEL_PHASES) / sum(
        phases(summary)[p] for p in MODEL_PHASES
    )
    # Kernels that take just as long as their launch leave the queue empty and the device busy.
    costs = [getattr(workload, phase) for phase in MODEL_PHASES]
    keeps_pace = any(0.8 <= kernel_ms / launch_ms <= 1 for _, launch_ms, kernel_ms in costs)
    if "LAUNCH_BOUND" in kinds(summary) and not keeps_pace:
        assert idle_in_model > 0.2
    if "had work queued" in summary["verdict"]["evidence"]:
        assert idle_in_model < 0.3


@settings(max_examples=40)
@given(workloads)
def test_removing_the_loader_gains_at_least_what_it_was_blamed_for(simulate, workload):
    before, _ = simulate(workload)
    after, _ = simulate(dataclasses.replace(workload, input_ms=0))
    step_ms = before["steps"]["time_ms"]["mean"]
    gain_ms = step_ms - after["steps"]["time_ms"]["mean"]
    assert (
        phases(before)["input"] - 0.005 * step_ms <= gain_ms <= workload.input_ms + 0.005 * step_ms
    )


def test_backward_is_timed_on_its_own_stream_after_a_teacher_on_another(virtual):
    virtual("""
        streams, used, record = ["main"], [], simulator.Event.record
        torch.sim.current_stream = lambda device: streams[-1]
        simulator.Event.record = lambda event, on=None: (used.append(on), record(event))
        net, teacher, augment = Net(30, "sim"), Net(3, "sim"), nn.Identity()
        for x in batches(5):
            output = net(x := x.to("sim"))
            streams.append("side")
            augment(x)
            assert used[-1] == "main"
            teacher(x)
            streams.pop()
            assert used[-1] == "side"
            learn(net, output)
            assert used[-4:] == ["main"] * 4
    """)


def test_the_last_loss_is_read_with_a_default_device_too(quick):
    need_the_simulator()
    summary = quick("""
        from support import simulator

        optimizer = sgd(model.to("sim"))
        x = torch.ones(4, 8).to("sim")
        torch.set_default_device("cpu")
        for step in range(10):
            (model(x).sum() * (float("nan") if step == 9 else 1)).backward()
            optimizer.step()
    """)
    losses = summary["progress"]["losses"]
    assert len(losses) == 10 and losses[-1] is None
