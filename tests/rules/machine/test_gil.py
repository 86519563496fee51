"""Another thread of the job holds the GIL: the rule on the virtual clock, the probe on the real."""

import pytest

HELD = """
    import threading
    ready, never = threading.Event(), threading.Event()
    def encode():
        ready.set(), never.wait()  # blame
    holder = threading.Thread(target=encode, name="events", daemon=True)
    holder.start(), ready.wait()

    class Model(Net):
        def forward(self, x):
            wait_for_the_gil({gil_ms}, holder)
            return super().forward(x)
    net, x = Model({model_ms}, "{device}"), torch.ones(4, 8).to("{device}")
    for _ in range(20):
        learn(net, net(x))
        wait_for_the_gil({gil_ms} / 2, holder)
        block({fault_ms})  # fault
"""


def held(virtual, gil_ms, model_ms=30, device="cpu", fault_ms=0):
    header = ""
    if device != "cpu":
        header = "simulator"
    settings = {"gil_ms": gil_ms, "model_ms": model_ms, "device": device, "fault_ms": fault_ms}
    return virtual(header, HELD.format(**settings))


def test_the_holder_is_named_and_no_innocent_line(virtual):
    job = held(virtual, 40)
    assert job.said == ["CPU_CONTENTION gil"]
    assert job.verdict["where"] == job.line()
    assert '"events"' in job.verdict["evidence"]
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / held(virtual, 0).step_ms, rel=0.05)


def test_a_short_wait_is_left_alone(virtual):
    assert held(virtual, 2).said == ["COMPUTE_BOUND"]


def test_another_fault_keeps_its_own_time(virtual):
    job = held(virtual, 20, fault_ms=60)
    assert job.said == ["RESIDUAL_HEAVY user_code", "CPU_CONTENTION gil"]
    assert job.verdict["where"] == job.line("# fault")
    assert job.verdict["lost_ms_per_step"] == pytest.approx(60, rel=0.2)


def test_on_a_device_only_idle_time_counts(virtual):
    assert held(virtual, 40, model_ms=3, device="sim").said == ["CPU_CONTENTION gil"]
    assert held(virtual, 20, model_ms=90, device="sim").said == ["COMPUTE_BOUND"]


BESIDE = """
    import random, threading, zlib
    numbers, noise = [random.random() for _ in range(30_000)], os.urandom(1 << 20)
    def work():
        while True:
            {work}  # blame
    def compress():
        while True:
            zlib.compress(noise)
    threading.Thread(target={target}, daemon=True).start()
    net, x = nn.Linear(256, 256), torch.ones(256, 256)
    optimizer, steps, began_s = sgd(net), 0, time.process_time()
    while steps < 8 or time.process_time() < began_s + 0.7:
        net(x).relu().square().mean().backward()
        optimizer.step()
        steps += 1
"""


@pytest.mark.parametrize("work", ["sum([i * i for i in range(2000)])", "sorted(numbers)"])
def test_the_real_sampler_finds_the_holder(real, work):
    job = real(BESIDE.format(work=work, target="work"))
    (process,) = job.run.processes
    stacks = [note["stack"] for note in process.unpacked().notes("gil") if note["held_us"]]
    assert job.line() in {frame.where for stack in stacks for frame in stack}
    assert "RESIDUAL_HEAVY user_code" not in job.said[:1]


def test_native_code_that_releases_the_gil_is_not_blamed(real):
    assert "CPU_CONTENTION gil" not in real(BESIDE.format(work="pass", target="compress")).said
