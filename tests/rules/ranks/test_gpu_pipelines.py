"""Pipelines over NCCL, whose batched sends and receives share one Work. They need two GPUs.

`make gpu-rehearsal` runs the same job over gloo.
"""

import pytest
from support.jobs import PRELUDE
from support.pipeline_job import BY_HAND, source

ON_TWO_RANKS = """
    rank = int(os.environ["RANK"])
    if "{backend}" == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        work = lambda ms: torch.cuda._sleep(int(ms * 1.5e6))
    dist.init_process_group("{backend}")
    train(rank)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("nccl", marks=pytest.mark.gpu),
        pytest.param("gloo", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("name", "settings", "cause", "rank"),
    [
        ("GPipe", "microbatches = 1; stage_ms = [300, 300]", "few_microbatches", None),
        ("1F1B", "stage_ms = [100, 700]", "uneven_stages", 1),
        (BY_HAND, "stage_ms = [100, 700]", "uneven_stages", 1),
    ],
)
def test_a_bubble(project, backend, name, settings, cause, rank):
    if backend == "nccl" and pytest.importorskip("torch").cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    project.write(PRELUDE, source(name, settings), ON_TWO_RANKS.format(backend=backend))
    report = project.record("--nproc-per-node", "2", "train.py")
    assert (cause, rank) in [(each["cause"], each["rank"]) for each in report["findings"]]
    assert [each["steps"]["count"] for each in report["ranks"]] == [12, 12]
