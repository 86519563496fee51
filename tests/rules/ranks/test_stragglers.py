"""Who everyone waits for, in real gloo jobs, and in the same jobs on the simulator's NCCL.

Most run on the virtual clock: on a busy machine, gloo's own time can rightly be the finding.
"""

from functools import partial

import pytest
from support.jobs import SHARDS_ON_THE_CPU, need_the_simulator

RANKS = "from support.ranks import *"
VIRTUAL_RANKS = {
    "gloo": "from support.virtual_ranks import *",
    "nccl": "from support.nccl_ranks import *",
}
nccl_only = pytest.mark.parametrize("collectives", ["nccl"])

JOB = """
    def train(rank):
        torch.manual_seed(0)
        net = {model}
        optimizer = sgd(net)
        for step, x in enumerate(DataLoader(Rows(rank), 4)):
            learn(optimizer, net(before(x, rank, step)))
            after(rank, step)
    on_ranks({count}, train)
"""
USUAL = """
    class Rows(Dataset):
        def __init__(self, rank):
            self.rank = rank
        def __len__(self):
            return 4 * 20
        def __getitem__(self, index):
            read(self.rank, index // 4)
            return torch.ones(8)
    def read(rank, step): pass
    def before(x, rank, step): return x
    def after(rank, step): pass
"""
MODELS = {
    "ddp": "DDP(Net())",
    "buffers": "DDP(Net(nn.BatchNorm1d(8)))",
    "unused": "DDP(Net(), find_unused_parameters=True)",
    "fsdp": "sharded(Net())",
}


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.slow)])
def collectives(request):
    return request.param


@pytest.fixture
def script(collectives, request):
    if collectives == "gloo in real time":
        return partial(request.getfixturevalue("real"), RANKS)
    if collectives == "nccl":
        need_the_simulator()
    return partial(request.getfixturevalue("virtual"), VIRTUAL_RANKS[collectives])


@pytest.fixture
def ranks(script):
    def run(fault="", model="DDP(Net())", count=3):
        if "sharded" in model and not SHARDS_ON_THE_CPU:
            pytest.skip("this torch's FSDP2 needs a GPU")
        return script(USUAL, fault, JOB.format(model=model, count=count))

    return run


def blamed(verdict):
    return verdict["kind"], verdict["cause"], verdict["rank"]


def warnings(report):
    return [found for found in report["findings"] if found["severity"] != "info"]


@pytest.mark.parametrize(
    "model",
    [
        "ddp",
        "fsdp",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("buffers", "unused")),
    ],
)
def test_a_slow_disk_on_one_rank(ranks, model, collectives):
    if (model, collectives) == ("unused", "nccl"):
        pytest.skip("it needs pinned memory, which the simulated device lacks")
    fault = """
        def read(rank, step):
            time.sleep(0.05 * (rank == 1))  # blame
    """
    job = ranks(fault, MODELS[model])
    report = job.report
    assert blamed(report["verdict"]) == ("INPUT_STRAGGLER", "storage", 1)
    assert report["verdict"]["where"] == job.line()
    assert [found["kind"] for found in warnings(report)] == ["INPUT_STRAGGLER"]
    input_ms = report["steps"]["phases_ms"]["input"]
    waiting_ms = [rank["waiting_ms"] for rank in report["ranks"]]
    assert waiting_ms == pytest.approx([input_ms, 0, input_ms], abs=0.25 * input_ms)
    for rank in report["ranks"]:
        total_ms = rank["own_ms"] + rank["waiting_ms"] + rank["communication_ms"]
        assert total_ms == pytest.approx(rank["steps"]["time_ms"]["mean"], rel=0.1)


@pytest.mark.parametrize("collectives", ["gloo in real time"])
@pytest.mark.parametrize("model", ["ddp", "fsdp"])
def test_gloo_s_real_waits_lie_inside_the_marks(ranks, model):
    fault = """
        Rows.__len__ = lambda _: 4 * 12
        def read(rank, step):
            time.sleep(0.125 * (rank == 1))  # blame
    """
    job = ranks(fault, MODELS[model], count=2)
    report = job.report
    assert blamed(report["verdict"]) == ("INPUT_STRAGGLER", "storage", 1)
    assert report["verdict"]["where"] == job.line()
    input_ms = report["steps"]["phases_ms"]["input"]
    waiting_ms = [rank["waiting_ms"] for rank in report["ranks"]]
    assert waiting_ms == pytest.approx([input_ms, 0], abs=0.25 * input_ms)


@pytest.mark.parametrize("model", ["DDP(Net(forward_s=0.15))", "sharded(Net(forward_s=0.25))"])
def test_a_balanced_job_raises_no_warning(ranks, model):
    report = ranks("def after(rank, step): dist.barrier()", model, count=2).report
    assert not warnings(report)
    assert report["distributed"]["compared_steps"] >= 10


@pytest.mark.parametrize(
    "meeting",
    [
        "pass",
        "dist.barrier()",
        pytest.param("dist.all_reduce(torch.ones(1, device=DEVICE))", marks=pytest.mark.slow),
    ],
)
def test_rank_0_saving_after_its_update(ranks, meeting):
    job = ranks(f"""
        def keep():
            torch.save(torch.ones(1), "state.pt")
            time.sleep(0.5)  # blame
        def after(rank, step):
            if rank == 0 and step % 5 == 3:
                keep()
            {meeting}
    """)
    assert blamed(job.verdict) == ("STRAGGLER", "checkpoint", 0)
    assert job.verdict["where"] == job.line()


def test_a_rank_that_is_slow_in_backward(ranks, collectives):
    job = ranks("""
        def slowly(gradient):
            time.sleep(0.15)  # blame
        def before(x, rank, step):
            x.requires_grad_().register_hook(slowly if rank == 2 else lambda gradient: None)
            return x
    """)
    assert "backward takes" in job.verdict["evidence"]
    if collectives == "nccl":  # On a device, no line in the model is blamed.
        assert blamed(job.verdict) == ("COMPUTE_STRAGGLER", None, 2)
    else:
        assert blamed(job.verdict) == ("COMPUTE_STRAGGLER", "user_code", 2)
        assert job.verdict["where"] == job.line()


def test_a_rank_that_collects_garbage(ranks):
    job = ranks("""
        def after(rank, step):
            if rank == 1:
                collect(100)
    """)
    assert blamed(job.verdict) == ("STRAGGLER", "gc", 1)


def test_uneven_lengths_rotate(ranks):
    fault = """
        class Attention(Net):
            def forward(self, x):
                self.forward_s = x.shape[1] / 1000
                return super().forward(x)
        def before(x, rank, step):
            return torch.ones(4, 200 if step % 3 == rank else 20, 8)
    """
    verdict = ranks(fault, "DDP(Attention())").verdict
    assert blamed(verdict) == ("COMPUTE_STRAGGLER", "rotating", None)
    assert "from 640 to 6,400 elements" in verdict["evidence"]


def test_slow_batches_rotate(ranks):
    job = ranks("""
        def read(rank, step):
            time.sleep(0.05 * (step % 3 == rank))  # blame
        def after(rank, step):
            torch.ones(1, device=DEVICE).item()  # Or a host would load ahead, and hide the pauses.
    """)
    assert blamed(job.verdict) == ("INPUT_STRAGGLER", "rotating", None)
    assert job.verdict["where"] == job.line()


def test_a_loader_that_is_slow_everywhere_is_no_straggler(ranks):
    job = ranks("def read(rank, step): time.sleep(0.05)")
    assert blamed(job.verdict) == ("INPUT_BOUND", "storage", None)


@nccl_only
def test_a_host_that_once_fell_behind_equally_slow_loaders_is_no_straggler(ranks):
    fault = "def read(rank, step): time.sleep(0.02 + 0.03 * (rank == 1 and step == 3))"
    job = ranks(fault, count=2)
    assert [blamed(found) for found in warnings(job.report)] == [("INPUT_BOUND", "storage", None)]


@nccl_only
def test_a_loader_that_syncs_does_not_hide_a_straggler(ranks):
    job = ranks("""
        def read(rank, step):
            torch.ones(1).to(DEVICE)
            time.sleep(0.03 * rank)
    """, count=2)  # fmt: skip
    assert blamed(job.verdict) == ("INPUT_STRAGGLER", "storage", 1)


ACCUMULATION = """
    import contextlib
    def train(rank):
        net = DDP(Net(nn.Linear(8, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 8), forward_s=0))
        optimizer = sgd(net)
        for step, x in enumerate(batches(4 * 10), 1):
            with net.no_sync() if {no_sync} and step % 4 else contextlib.nullcontext():
                net(x).sum().backward()  # blame
            if step % 4 == 0:
                optimizer.step()
    on_ranks(2, train)
"""


@pytest.mark.parametrize("no_sync", [False, True])
def test_accumulation_without_no_sync(script, no_sync):
    job = script(ACCUMULATION.format(no_sync=no_sync))
    report = job.report
    found = [f["where"] for f in report["findings"] if f["cause"] == "missing_no_sync"]
    assert found == ([] if no_sync else [job.line()])
    syncs = 1 if no_sync else 4
    assert report["distributed"]["collectives_per_step"] == syncs
    assert report["distributed"]["bytes_per_step"] == pytest.approx(
        syncs * 4 * 2048 * 2066, rel=0.01
    )


@pytest.mark.parametrize(
    "collectives", ["gloo in real time", pytest.param("nccl", marks=pytest.mark.slow)]
)
def test_many_small_collectives(ranks):
    fault = """
        from torch.distributed import all_reduce
        def after(rank, step):
            for _ in range(200):
                all_reduce(torch.ones(1, device=DEVICE))  # blame
    """
    job = ranks(fault, "DDP(Net(forward_s=0))", count=2)
    report = job.report
    assert report["distributed"]["collectives_per_step"] == 201
    assert report["steps"]["phases_ms"]["collective"] > report["steps"]["phases_ms"]["residual"]


def test_a_slow_exchange_on_every_rank_is_no_straggler(ranks):
    fault = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        def far_away(state, bucket):
            time.sleep(0.15)
            return allreduce_hook(state, bucket)
        def distant():
            net = DDP(Net())
            net.register_comm_hook(None, far_away)
            return net
    """
    assert blamed(ranks(fault, "distant()").verdict) == ("COMMUNICATION_BOUND", "slow_link", None)


def test_batches_that_one_rank_is_slow_to_make_by_hand(script):
    job = script("""
        def get_batch(rank):
            time.sleep(0.15 * rank)  # blame
            return torch.ones(4, 8)
        def train(rank):
            net = DDP(Net())
            optimizer = sgd(net)
            for _ in range(20):
                x = get_batch(rank)
                learn(optimizer, net(x))
        on_ranks(2, train)
    """)  # fmt: skip
    assert [blamed(found) for found in warnings(job.report)] == [("INPUT_STRAGGLER", "storage", 1)]
    assert job.verdict["where"] == job.line()


def test_pipeline_stages_are_not_called_stragglers(real):
    job = real(RANKS, """
        def train(rank):
            net = Net(forward_s=0.02 + 0.1 * rank)
            optimizer = sgd(net)
            for x in batches(12):
                if rank == 0:
                    hidden = net(x)
                    dist.send(hidden.detach(), 1)
                    dist.recv(x, 1)
                    hidden.backward(x)
                else:
                    dist.recv(x, 0)
                    net(x.requires_grad_()).sum().backward()
                    dist.send(x.grad, 0)
                optimizer.step()
        on_ranks(2, train)
    """)  # fmt: skip
    report = job.report
    assert {found["kind"] for found in warnings(report)} == {"PIPELINE_BUBBLE"}
    assert [rank["waiting_ms"] for rank in report["ranks"]] == [None, None]


def test_a_comm_hook_s_bytes_are_counted_once_and_subclasses_keep_their_methods(ranks):
    fault = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        class Pending(dist.Work):
            def wait(self, timeout=None):
                return super().wait(__import__("datetime").timedelta(milliseconds=1))
        def compressed():
            try:
                Pending().wait()
            except RuntimeError as error:
                assert "timed out" in str(error).lower()
            net = DDP(Net(nn.Linear(8, 8192), nn.Linear(8192, 8), forward_s=0))
            net.register_comm_hook(None, fp16_compress_hook)
            return net
    """
    size_bytes = ranks(fault, "compressed()", count=2).report["distributed"]["bytes_per_step"]
    assert size_bytes == pytest.approx(2 * 8192 * 17, rel=0.01)


def test_two_ranks_that_are_late_for_different_reasons(ranks):
    fault = """
        def read(rank, step):
            time.sleep(0.06 * (rank == 3))
        def after(rank, step):
            torch.ones(1, device=DEVICE).item()  # Or the wait for rank 3 would hide the printing.
            if rank == 0:
                print(step, time.sleep(0.15))
    """
    found = [blamed(each) for each in warnings(ranks(fault, count=4).report)]
    assert found == [("INPUT_STRAGGLER", "storage", 3), ("STRAGGLER", "logging", 0)]


# Gloo cannot reduce the simulator's tensors, so the ranks meet over the loss.
ON_THE_SIMULATOR = """
    def train(rank):
        from support import simulator
        simulator.UUID = simulator.UUID[:-1] + str(rank)
        simulator.stream.copy_s = {copy_s} * rank
        model.register_forward_hook(lambda *_: simulator.stream.launch(0.05 + {kernel_s} * rank))
        optimizer = sgd(model.to("sim"))
        for x in batches(15):
            x = x.to("sim")  # blame
            dist.all_reduce(learn(optimizer, model(x)).cpu())
    on_ranks(2, train)
"""


@pytest.mark.parametrize(
    ("copy_s", "kernel_s", "kind", "cause"),
    [(0.15, 0, "H2D_STRAGGLER", "pageable"), (0, 0.15, "COMPUTE_STRAGGLER", "thermal")],
)
def test_a_slow_copy_and_a_hot_card(project, nvml, copy_s, kernel_s, kind, cause):
    job = ON_THE_SIMULATOR.format(copy_s=copy_s, kernel_s=kernel_s)
    summary = project.train(RANKS, job, env={**nvml, "NVML_FAULT": "hot", "NVML_UTIL": "90,90"})
    assert blamed(summary["verdict"]) == (kind, cause, 1)
    assert summary["steps"]["clock"] == "device"
    assert ", GPU 1, " in summary["verdict"]["evidence"]
