"""After an out-of-memory error, the report says what held the memory and what would fit."""

import re

import pytest
from support.jobs import need_the_simulator
from support.out_of_memory_job import JOB, TRAIN


@pytest.fixture
def run(virtual):
    need_the_simulator()
    return lambda source: virtual(JOB, source)


@pytest.mark.parametrize(("batch", "marker"), [(96, "# loss"), (256, "# blame")])
def test_the_batch_that_is_advised_fits(run, batch, marker):
    job = run("limit_memory(8); " + TRAIN.format(batch=batch))
    verdict = job.verdict
    assert (job.said, verdict["severity"]) == (["MEMORY_PRESSURE device"], "critical")
    assert verdict["where"] == job.line(marker)
    assert "Held: activations" in verdict["evidence"]
    assert "checkpoint" in verdict["fix"]
    advised, times = map(int, re.search(r"batch of (\d+) .* over (\d+)", verdict["fix"]).groups())
    assert advised * times == batch and advised >= 16
    assert run("limit_memory(8); " + TRAIN.format(batch=advised)).run.processes[0].error is None


@pytest.mark.parametrize(
    ("source", "evidence", "fix"),
    [
        (
            "limit_memory(6); net = build(256).to('sim'); ends(lambda: train(net, adam(net), 1))",
            "parameters 2.0 MiB, gradients 2.0 MiB, optimizer state",
            "need 8.0 MiB at any batch: use an 8-bit optimizer",
        ),
        (
            "limit_memory(1); ends(lambda: build(256).to('sim'))",
            "Held: parameters",
            "^The weights alone take 2.0 MiB",
        ),
        (
            "limit_memory(16, others_mib=12); " + TRAIN.format(batch=64),
            "Other processes held 12.0 MiB",
            "^Free the card",
        ),
        (
            "limit_memory(8, unusable_mib=3); " + TRAIN.format(batch=64),
            "3.0 MiB was reserved",
            "^Set PYTORCH_CUDA_ALLOC_CONF",
        ),
        (
            "limit_memory(2); net = build(depth=2).to('sim'); kept = []\n"
            "ends(lambda: train(net, sgd(net), 16, 99, lambda y: kept.append(y.detach())))",
            "had grown by",
            "^(?!.*a batch of).*(keep|Keep)",
        ),
        (
            "limit_memory(4); net = build().to('sim'); train(net, sgd(net), 2)\n"
            "ends(lambda: net.eval()(torch.randn(128, 64, 32).to('sim')))",
            "Held: activations",
            "^If this pass trains nothing, run it under torch.no_grad",
        ),
        (
            "limit_memory(8); data = torch.empty(6 << 18, device='sim'); " + TRAIN.format(batch=32),
            "Held: other tensors",
            "^Keep the 6.. MiB of other tensors",
        ),
    ],
    ids=["state", "weights", "others", "fragments", "leak", "evaluation", "data"],
)
def test_each_holder_has_its_own_fix(run, source, evidence, fix):
    job = run(source)
    assert job.said[0] == "MEMORY_PRESSURE device"
    assert job.said.count("MEMORY_PRESSURE device") == 1
    assert evidence in job.verdict["evidence"]
    assert re.search(fix, job.verdict["fix"])


def test_the_host_and_the_older_message(run):
    job = run("""
        net = build()
        net[4].register_forward_pre_hook(lambda *_: torch.empty(1 << 58))  # hook
        optimizer = sgd(net)
        ends(lambda: net(torch.randn(64, 64, 32)))
    """)
    assert (job.said, job.verdict["where"]) == (["MEMORY_PRESSURE host"], job.line("# hook"))
    assert "activations 2.5 MiB" in job.verdict["evidence"]
    assert "autocast" not in job.verdict["fix"]

    job = run("""
        def fail():
            raise RuntimeError(
                "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 6.00 GiB total capacity; "
                "3.50 GiB already allocated; 1.50 GiB free; 3.60 GiB reserved in total by PyTorch)"
            )
        ends(fail)
    """)
    assert "2.0 GiB" in job.verdict["evidence"] and "1.5 GiB free of 6.0" in job.verdict["evidence"]


def test_a_job_that_catches_the_error(run):
    job = run("""
        limit_memory(8)
        net = build().to("sim")
        optimizer = sgd(net)
        gc.disable()
        before_bytes = simulator.memory["allocated_bytes.all.current"]
        try:
            train(net, optimizer, 256)
        except torch.cuda.OutOfMemoryError:
            pass
        assert simulator.memory["allocated_bytes.all.current"] == before_bytes
        ends(lambda: train(net, optimizer, 2))
    """)
    job.run.status = "failed"
    assert "MEMORY_PRESSURE device" not in job.said

    # As Hydra does: it prints the error, and exits.
    job = run(
        "limit_memory(8); net = build().to('sim'); ends(lambda: train(net, sgd(net), 256), 1)"
    )
    assert "MEMORY_PRESSURE device" not in job.said
    job.run.status = "failed"
    assert job.said == ["MEMORY_PRESSURE device"]
