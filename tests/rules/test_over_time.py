"""What grows or recurs as a run goes on."""

import numpy as np
import pytest

from whyidle.model.process import Worker
from whyidle.model.readings import Series

MIB = 1 << 20


@pytest.mark.parametrize(
    ("extra_ms", "model_ms", "said"),
    [
        ("step", 30, "SLOWING_DOWN"),
        ("0", "30 + step / 3", "COMPUTE_BOUND"),  # Every phase alike, as on a busy machine.
        ("30 * (step > 30)", 30, "SLOWING_DOWN sudden"),
        ("60 - step", 30, "RESIDUAL_HEAVY user_code"),
    ],
)
def test_slowing_down(virtual, extra_ms, model_ms, said):
    job = virtual(f"""
        net = Net()
        for step, x in enumerate(batches(60)):
            net.ms = {model_ms}
            learn(net, net(x))
            spend(3)
            spend({extra_ms})  # blame
    """)
    assert job.said == [said]
    if said == "SLOWING_DOWN":
        assert job.verdict["where"] == job.line()
        assert job.verdict["speedup"] == pytest.approx(job.step_ms / 33, rel=0.05)


@pytest.mark.parametrize(("last_ms", "said"), [(26, "COMPUTE_BOUND"), (80, "SLOWING_DOWN")])
def test_a_short_cpu_run_must_slow_more_than_a_neighbour_could_make_it(virtual, last_ms, said):
    job = virtual(f"""
        net = Net()
        for step, x in enumerate(batches(60)):
            net.ms = 10 + {last_ms - 10} * step / 60
            learn(net, net(x))
    """)
    assert job.said == [said]


KEEPING = """
    simulator.count_memory()
    net, kept = Net(100, "sim"), []
    for step, x in enumerate(batches(60)):
        learn(net, net(x.to("sim")))
        kept.append(torch.empty(1 << 18, device="sim"))
        {then}
"""


def test_device_memory_that_creeps(virtual):
    job = virtual(KEEPING.format(then=""))
    assert job.said[0] == "MEMORY_CREEP device"
    assert "600 MiB a minute" in job.verdict["headline"]
    assert "runs out in 27 min" in job.verdict["evidence"]  # 16 GiB at 10 MiB a second.


@pytest.mark.parametrize("then", ["del kept[35:]", "step % 10 or kept.clear()"])
def test_memory_that_levels_off_or_is_given_back(virtual, then):
    assert virtual(KEEPING.format(then=then)).said == ["COMPUTE_BOUND"]


def test_allocator_retries(virtual):
    job = virtual(KEEPING.format(then="kept.clear(); simulator.memory['num_alloc_retries'] = step"))
    assert job.said == ["MEMORY_PRESSURE device"]
    assert job.report["hardware"]["limit"] == "gpu_memory"


def test_the_trainer_s_memory_creeps(virtual):
    job = virtual("""
        net, kept = Net(1000), []
        for x in batches(30):
            learn(net, net(x))
            kept.append(torch.ones(1 << 20))
    """)
    assert job.said == ["MEMORY_CREEP host"]


def test_a_worker_s_memory_creeps(real):
    job = real("""
        for x in batches(20, num_workers=1):
            model(x)
    """)
    (process,) = job.run.processes
    ((key, (worker,)),) = process.workers.items()
    assert worker.usage.column("memory_bytes")[0] > 0
    times_s = process.unix_s(np.linspace(*process.timelines[0].host_us[[0, -1]], 400))
    growing = Series(times_s, {"private_bytes": np.linspace(0, 1000 * MIB, 400)})
    process.timelines[0].host_us[:] = np.linspace(
        *process.timelines[0].host_us[[0, -1]], len(process.timelines[0])
    )
    process.workers[key] = [Worker(worker.fetches, worker.samples, growing)]
    assert "MEMORY_CREEP workers" in job.said


COMPILING = """
    def backend(graph, inputs):
        spend(500)
        return graph.forward
    net = Net(30)
    def scale(x):
        return x * 2
    fast = torch.compile(scale, backend=backend, dynamic=False)
    for step in range(40):
        learn(net, net(fast(torch.ones({rows}, 8))))  # blame
"""


@pytest.mark.parametrize("rows", ["2 + step // 6", "2 + min(step, 6)"])
def test_recompiles_and_their_reason(virtual, rows):
    job = virtual(COMPILING.format(rows=rows))
    assert (job.said, job.verdict["where"]) == (["RECOMPILING"], job.line())
    assert "in scale: tensor 'x' size mismatch" in job.verdict["evidence"]
    assert "dynamic=True" in job.verdict["fix"]


def test_one_recompile_is_no_habit(virtual):
    assert virtual(COMPILING.format(rows="3 if step == 20 else 4")).said == ["COMPUTE_BOUND"]
