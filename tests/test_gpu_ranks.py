"""The ranks' faults on real GPUs: over NCCL where there are two, and else over gloo on one."""

import pytest
from support.jobs import PRELUDE

pytestmark = pytest.mark.gpu

JOB = """
    from torch import distributed as dist
    from torch.distributed.fsdp import fully_shard
    rank, nccl = int(os.environ["RANK"]), torch.cuda.device_count() > 1
    torch.cuda.set_device(rank * nccl)
    dist.init_process_group("nccl" if nccl else "gloo")
    DDP = nn.parallel.DistributedDataParallel

    class Rows(Dataset):
        def __len__(self):
            return 4 * 40
        def __getitem__(self, index):
            time.sleep(0.03 * is_late("input"))
            return torch.ones(8)

    def is_late(fault):
        return fault == "{fault}" and rank == 1

    def spin(ms):
        torch.cuda._sleep(int(ms * 1.5e6))

    class Net(nn.Sequential):
        def forward(self, x):
            spin(20 + 120 * is_late("forward"))
            return super().forward(x)

    net = {wrap}(Net(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats={buffers})).cuda())
    optimizer = sgd(net)
    for step, x in enumerate(DataLoader(Rows(), 4, pin_memory=True)):
        net(x.cuda(non_blocking=True)).sum().backward()
        optimizer.step()
        time.sleep(0.12 * is_late("residual") + 600 * (is_late("hang") and step == 9))
        if "{fault}" == "hang" and rank == 0 and step == 9:
            __import__("threading").Timer(8, os._exit, [1]).start()
    dist.barrier()
    dist.destroy_process_group()
"""


def two_gpus():
    import torch

    return torch.cuda.device_count() > 1


def run(project, fault, wrap="DDP", buffers=False):
    project.write(PRELUDE, JOB.format(fault=fault, wrap=wrap, buffers=buffers))
    words = "--out", "run", "--hang-after", "3", "--nproc-per-node", "2", "train.py"
    return project.whyidle("run", *words).stderr, project.summary()


@pytest.mark.parametrize(
    ("fault", "wrap", "buffers", "kind"),
    [
        ("input", "DDP", False, "INPUT_STRAGGLER"),
        ("input", "DDP", True, "INPUT_STRAGGLER"),
        ("input", "fully_shard", False, "INPUT_STRAGGLER"),
        ("forward", "DDP", False, "COMPUTE_STRAGGLER"),
        ("residual", "DDP", False, "STRAGGLER"),
    ],
)
def test_the_late_rank_is_found_on_the_device_clock(project, fault, wrap, buffers, kind):
    if not two_gpus() and (wrap == "fully_shard" or fault == "forward"):
        pytest.skip("needs two GPUs")
    said, summary = run(project, fault, wrap, buffers)
    assert "stopped measuring" not in said
    assert (summary["status"], summary["steps"]["clock"]) == ("complete", "device")
    assert (summary["verdict"]["kind"], summary["verdict"]["rank"]) == (kind, 1)
    assert summary["ranks"][0]["waiting_ms"] > 50


def test_a_balanced_job_has_no_straggler(project):
    if not two_gpus():
        pytest.skip("needs two GPUs")
    kinds = [found["kind"] for found in run(project, "none")[1]["findings"]]
    assert not [kind for kind in kinds if "STRAGGLER" in kind or "COMMUNICATION" in kind]


def test_a_hang_is_told_while_it_lasts(project):
    assert "HANG on rank 1" in run(project, "hang")[0].partition("train.py failed")[0]
