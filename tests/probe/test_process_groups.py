"""What real gloo jobs record of their process groups, and that recording it changes nothing."""

import sys

import pytest
from support.jobs import PRELUDE, SHARDS_ON_THE_CPU

from whyidle.model.process import ProcessGroup
from whyidle.probe.process_groups import Group

RANKS = "from support.ranks import *"

pytestmark = pytest.mark.skipif(not SHARDS_ON_THE_CPU, reason="this torch's meshes need a GPU")

SPLIT = """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, init_device_mesh, parallel

    def split(net, mesh):
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        return parallel.parallelize_module(net, mesh, plan)
"""


def calls_of(job, rank):
    (process,) = (process for process in job.run.processes if process.rank == rank)
    return {
        (call.operation, call.awaits, tuple(call.group.ranks), call.group.name, call.peer)
        for call in process.collectives.values()
        if call.group
    }


def dimensions(report):
    found = report["distributed"]["dimensions"]
    return {each["name"]: (each["parallelism"], each["size"]) for each in found}


def blamed(verdict):
    return verdict["kind"], verdict["cause"], verdict["rank"], verdict["where"]


@pytest.mark.parametrize(
    ("ranks", "runs"),
    [([7], 1), (range(10_000), 1), (range(3, 10_000, 8), 1), ([9, 8, 1, 0], 2), ([0, 1, 3, 7], 2)],
)
def test_ranks_are_stored_as_runs(ranks, runs):
    ranges = Group(list(ranks), None).ranges
    assert len(ranges) == runs
    assert ProcessGroup(tuple(range(*bounds) for bounds in ranges)).ranks == sorted(ranks)


def test_groups_made_by_hand_as_megatron_does(real):
    job = real(RANKS, """
        from torch.distributed import _functional_collectives as functional
        class RowParallel(Net):
            def forward(self, x):
                output = super().forward(x)
                dist.all_reduce(output.detach(), group=self.partners)
                return output
        def train(rank):
            tensor = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
            data = [dist.new_group(ranks, group_desc="copies") for ranks in ([0, 2], [1, 3])]
            RowParallel.partners = tensor
            net = DDP(RowParallel(), process_group=data[rank % 2])
            optimizer = sgd(net)
            for x in batches(12):
                time.sleep(0.2 * (rank == 3))  # blame
                learn(optimizer, net(x.repeat(64, 1)))
            functional.all_gather_single(x, 0, data[rank % 2]).sum()
            if rank == 2:
                dist.send(x, 3, tensor)
            if rank == 3:
                dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 2, tensor)])[0].wait()
        on_ranks(4, train)
    """)  # fmt: skip
    assert calls_of(job, 3) >= {
        ("all_reduce", None, (2, 3), None, None),
        ("wait", "all_reduce", (2, 3), None, None),
        ("ddp_gradients", None, (1, 3), "copies", None),
        ("all_gather", None, (1, 3), "copies", None),
        ("recv", None, (2, 3), None, 2),
        ("wait", "recv", (2, 3), None, 2),
        ("barrier", None, (0, 1, 2, 3), None, None),
    }
    report = job.report
    assert dimensions(report) == {None: ("tensor", 2), "copies": ("data", 2)}
    assert blamed(report["verdict"]) == ("STRAGGLER", "user_code", 3, job.line())
    assert report["verdict"]["ranks"] == [3]


@pytest.mark.parametrize(
    "meeting",
    [
        "dist.monitored_barrier()",
        "functional.all_reduce_coalesced([x, x + 1], 'sum', dist.group.WORLD)[1].sum()",
    ],
)
def test_less_usual_ways_to_wait(virtual, meeting):
    job = virtual("from support.virtual_ranks import *", f"""
        from torch.distributed import _functional_collectives as functional
        def train(rank):
            net = Net()
            optimizer = sgd(net)
            for x in batches(12):
                learn(optimizer, net(x))
                time.sleep(0.1 * rank)  # blame
                {meeting}
        on_ranks(2, train)
    """)  # fmt: skip
    assert [rank["waiting_ms"] for rank in job.report["ranks"]] == pytest.approx([100, 0], abs=1)
    assert job.verdict["where"] == job.line()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "names", "sharded", "expected"),
    [
        ((2,), ("tp",), None, {"tp": ("tensor", 2)}),
        ((2, 2), ("dp", "tp"), "dp", {"dp": ("data", 2), "tp": ("tensor", 2)}),
    ],
)
def test_a_slow_layer_under_dtensor(real, shape, names, sharded, expected):
    job = real(RANKS, SPLIT, f"""
        def pause(module, inputs):
            time.sleep(0.3 * (dist.get_rank() == 1))  # blame
        def train(rank):
            mesh = init_device_mesh("cpu", {shape}, mesh_dim_names={names})
            net = split(Net(), mesh["tp"])
            net[1].register_forward_pre_hook(pause)
            if {sharded!r}:
                fully_shard(net, mesh=mesh["dp"])
            optimizer = sgd(net)
            for x in batches(12):
                learn(optimizer, net(x.repeat(64, 1)))
        on_ranks({2 * len(shape)}, train)
    """)  # fmt: skip
    report = job.report
    assert blamed(report["verdict"]) == ("COMPUTE_STRAGGLER", "user_code", 1, job.line())
    assert [rank["steps"]["count"] for rank in report["ranks"]] == [12] * 2 * len(shape)
    assert dimensions(report) == expected
    (tensor,) = (each for each in report["distributed"]["dimensions"] if each["name"] == "tp")
    assert (tensor["collectives_per_step"], tensor["bytes_per_step"]) == (1, 256 * 8 * 4)


@pytest.mark.slow
def test_hsdp_gathers_among_shards_and_reduces_among_all(real):
    job = real(RANKS, SPLIT, """
        def train(rank):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
            net = fully_shard(Net(), mesh=mesh)
            learn(sgd(net), net(torch.ones(4, 8)))
        on_ranks(4, train)
    """)  # fmt: skip
    assert calls_of(job, 2) >= {
        ("fsdp_gather", None, (2, 3), "shard", None),
        ("fsdp_reduce", None, (0, 1, 2, 3), "replicate+shard", None),
    }


@pytest.mark.slow
def test_torch_still_knows_the_operators(real):
    real(RANKS, """
        from torch.fx.experimental.proxy_tensor import make_fx
        operator = torch.ops._c10d_functional.all_reduce
        table = {operator, operator.default}
        def reduce(x):
            started = torch.ops._c10d_functional.all_reduce(x, "sum", "0")
            return torch.ops._c10d_functional.wait_tensor(started)
        def train(rank):
            assert operator in table and operator.default in table
            assert torch.jit.script(reduce)(torch.ones(1)) == 2
            graph = make_fx(reduce)(torch.ones(1)).graph
            assert operator.default in [node.target for node in graph.nodes]
        on_ranks(2, train)
    """)  # fmt: skip


@pytest.mark.slow
def test_on_a_device_the_wait_is_the_stream_s(virtual):
    job = virtual("from support.nccl_ranks import *", """
        from torch.distributed import _functional_collectives as functional
        class RowParallel(Net):
            def forward(self, x):
                output = super().forward(x)
                functional.all_reduce(output.detach(), "sum", self.partners).wait()
                return output
        def train(rank):
            RowParallel.partners = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
            copies = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
            net = DDP(RowParallel(forward_s=0.04 + 0.06 * (rank == 3)), process_group=copies)
            optimizer = sgd(net)
            for x in batches(12):
                learn(optimizer, net(x.repeat(64, 1))).item()
        on_ranks(4, train)
    """)  # fmt: skip
    report = job.report
    assert (report["verdict"]["kind"], report["verdict"]["ranks"]) == ("COMPUTE_STRAGGLER", [3])
    waiting_ms = [rank["waiting_ms"] for rank in report["ranks"]]
    assert waiting_ms == pytest.approx([60, 60, 60, 0], abs=3)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_collectives_are_seen_and_change_no_bit_graph_or_cache_key(project, backend):
    project.write(PRELUDE, RANKS, SPLIT, f"""
        from torch._dynamo.utils import counters
        def train(rank):
            torch.manual_seed(0)
            mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
            plan = {{
                "0": parallel.ColwiseParallel(input_layouts=Shard(0)),
                "2": parallel.RowwiseParallel(output_layouts=Shard(0)),
            }}
            net = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8))
            net = parallel.parallelize_module(net, mesh, plan)
            fast, optimizer = torch.compile(net, backend={backend!r}, fullgraph=True), sgd(net)
            for x in batches(12):
                learn(optimizer, fast(x.repeat(64, 1)))
            weights = [weight.full_tensor().tolist() for weight in net.parameters()]
            if rank == 0:
                print(weights, sorted(counters["stats"].items()))
                print(counters["inductor"]["fxgraph_cache_miss"])
        on_ranks(2, train)
    """)  # fmt: skip
    env = {"TORCHINDUCTOR_CACHE_DIR": str(project.path / "cache")}
    bare = project.call(sys.executable, "train.py", env=env)
    assert bare.returncode == 0, bare.stderr
    (project.path / "store").unlink(missing_ok=True)  # It holds the last run's ports.
    summary = project.record("train.py", env=env)
    results, cache_misses = project.result.stdout.splitlines()[:2]
    assert results == bare.stdout.splitlines()[0]
    assert cache_misses == "0"
    assert summary["steps"]["count"] == 12
    (tensor,) = summary["distributed"]["dimensions"]
    # Forward gathers and scatters. Backward gathers, and the input needs no gradient.
    assert (tensor["name"], tensor["collectives_per_step"]) == ("tp", 3)
    assert tensor["bytes_per_step"] == 3 * 512 * 8 * 4
