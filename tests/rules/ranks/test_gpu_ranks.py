"""The ranks' faults over NCCL. On one card, the ranks pose as two hosts, which NCCL allows.

`make gpu-rehearsal` runs the same job over gloo.
"""

import pytest
from support.jobs import PRELUDE

pytestmark = pytest.mark.parametrize(
    "backend",
    [pytest.param("nccl", marks=pytest.mark.gpu), "gloo"],
)
CLOCKS = {"nccl": "device", "gloo": "host"}
TIMED_OUT = {"nccl": "Watchdog caught collective operation timeout", "gloo": "Timed out waiting"}

JOB = """
    import resource, signal
    from datetime import timedelta
    from torch import distributed as dist
    from torch.distributed.fsdp import fully_shard
    from support.sharding import fsdp1
    rank, device = int(os.environ["RANK"]), torch.device("cpu")
    if "{backend}" == "nccl":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        # After a time-out the watchdog waits four times this long, by default a minute.
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "250"
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if torch.cuda.device_count() == 1:
            os.environ["NCCL_HOSTID"] = "host" + str(rank)
    dist.init_process_group("{backend}")
    DDP = nn.parallel.DistributedDataParallel

    class Rows(Dataset):
        def __len__(self):
            return 4 * 25
        def __getitem__(self, index):
            time.sleep(0.03 * is_late("input"))
            return torch.ones(8)

    def is_late(fault):
        return fault == "{fault}" and rank == 1

    def spin(ms):
        if device.type == "cuda":
            torch.cuda._sleep(int(ms * 1.5e6))
        else:
            time.sleep(ms / 1000)

    class Net(nn.Sequential):
        def forward(self, x):
            spin(20 + 120 * is_late("forward"))
            return super().forward(x)

    def row_parallel(net):
        from torch.distributed._functional_collectives import all_reduce
        def add_up(module, inputs, output):
            all_reduce(output.detach(), "sum", dist.group.WORLD).wait()
        net.register_forward_hook(add_up)
        return net

    net = {wrap}(Net(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats={buffers})).to(device))
    optimizer = sgd(net)
    for step, x in enumerate(DataLoader(Rows(), 4, pin_memory=device.type == "cuda")):
        net(x.to(device, non_blocking=True)).sum().backward()
        optimizer.step()
        time.sleep(0.12 * is_late("residual"))
        if is_late("hang") and step == 9:
            time.sleep(600)  # blame
        if "{fault}" == "hang" and step == 5:  # Setting up NCCL may take longer than this.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
            signal.alarm(40)  # It ends a rank that no watchdog does.
    dist.barrier()
    dist.destroy_process_group()
"""


def need_a_device_each(backend):
    """Ranks that share a card take turns on it, so one rank's kernels delay the other's."""
    if backend == "nccl" and pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def run(project, backend, fault, wrap="DDP", buffers=False):
    project.write(PRELUDE, JOB.format(backend=backend, fault=fault, wrap=wrap, buffers=buffers))
    words = "--out", "run", "--hang-after", "3", "--nproc-per-node", "2", "train.py"
    return project.whyidle("run", *words).stderr, project.summary()


@pytest.mark.slow
def test_a_time_out_is_told_before_it_fires_and_blamed_on_the_absent_rank(project, backend):
    said, summary = run(project, backend, "hang")
    assert "stopped measuring" not in said
    assert TIMED_OUT[backend] in said
    assert "HANG on rank 1" in said.partition("train.py FAILED")[0]
    verdict = summary["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("HANG", 1)
    assert verdict["where"] == project.line_of("# blame")
    assert "Rank 0 waited for it in DDP's gradient all-reduce" in verdict["evidence"]


@pytest.mark.parametrize(
    ("fault", "wrap", "buffers", "kind"),
    [
        ("input", "DDP", False, "INPUT_STRAGGLER"),
        pytest.param("input", "DDP", True, "INPUT_STRAGGLER", marks=pytest.mark.slow),
        ("input", "fully_shard", False, "INPUT_STRAGGLER"),
        pytest.param("input", "fsdp1", False, "INPUT_STRAGGLER", marks=pytest.mark.slow),
        pytest.param("input", "row_parallel", False, "INPUT_STRAGGLER", marks=pytest.mark.slow),
        ("forward", "DDP", False, "COMPUTE_STRAGGLER"),
        pytest.param("residual", "DDP", False, "STRAGGLER", marks=pytest.mark.slow),
    ],
)
def test_the_late_rank_is_found_on_the_device_clock(project, backend, fault, wrap, buffers, kind):
    if fault == "forward":
        need_a_device_each(backend)
    said, summary = run(project, backend, fault, wrap, buffers)
    assert "stopped measuring" not in said
    assert (summary["status"], summary["steps"]["clock"]) == ("complete", CLOCKS[backend])
    assert (summary["verdict"]["kind"], summary["verdict"]["rank"]) == (kind, 1)
    assert summary["ranks"][0]["waiting_ms"] > 50


def test_a_balanced_job_has_no_straggler(project, backend):
    need_a_device_each(backend)
    kinds = [found["kind"] for found in run(project, backend, "none")[1]["findings"]]
    assert not [kind for kind in kinds if "STRAGGLER" in kind or "COMMUNICATION" in kind]
