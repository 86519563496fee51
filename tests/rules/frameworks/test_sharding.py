"""Waits on side streams are measured or said not to be, and advice fits the framework."""

import re
import sys

import pytest
from support.cluster import Cluster
from support.jobs import PRELUDE, need_the_simulator
from support.out_of_memory_job import JOB as OUT_OF_MEMORY
from support.out_of_memory_job import TRAIN

from whyidle.model.process import Collective
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import read_run

ON_STREAMS = """
    from support import nccl, streams
    from support.ranks import *
    from support.sharding import *
    simulator.card["major"] = 8

    class Layer(nn.Linear):
        def forward(self, x):
            simulator.stream.launch(self.ms / 1000)
            return super().forward(x)

    def train(rank):
        Layer.ms = 40 + 30 * rank * IS_UNEVEN
        net = wrap(nn.Sequential(*(Layer(8, 8) for _ in range(3))).to("sim"))
        optimizer = sgd(net)
        for x in batches(12):
            learn(optimizer, net(x.to("sim", non_blocking=True))).item()
"""
RUN = "on_ranks(2, train)"
BY_HAND = """
    def wrap(net):
        side = streams.Stream()
        def gather(layer, inputs):
            side.wait_stream(simulator.stream)
            with streams.on_stream(side if ON_THE_SIDE else None):
                dist.all_gather_into_tensor(layer.bias.new_empty(16), layer.bias.detach())
            simulator.stream.wait_stream(side)
        for layer in net:
            layer.register_forward_pre_hook(gather)
        return net
"""
FSDP1 = """
    from torch.distributed.fsdp import MixedPrecision
    wrap = lambda net: fsdp1(net, **{options})
"""
FSDP2 = """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    nccl.keep_fsdp_storage()
    def wrap(net):
        mesh = init_device_mesh("sim", (2,))
        for part in (*net, net):
            fully_shard(part, mesh=mesh, **{options})
        return net
"""
BF16 = {
    FSDP1: "dict(mixed_precision=MixedPrecision(torch.bfloat16))",
    FSDP2: "dict(mp_policy=MixedPrecisionPolicy(torch.bfloat16))",
}


@pytest.fixture
def on_streams(virtual):
    need_the_simulator()
    return lambda wrap, is_uneven: virtual(f"IS_UNEVEN = {is_uneven}", ON_STREAMS, wrap, RUN)


def waiting_ms(report):
    return [rank["waiting_ms"] for rank in report["ranks"]]


def test_waits_on_an_unknown_side_stream_are_not_called_zero(on_streams):
    report = on_streams(BY_HAND.replace("ON_THE_SIDE", "True"), True).report
    assert report["verdict"]["kind"] == "INCOMPLETE_DATA"
    assert waiting_ms(report) == [None, None]
    assert {rank["steps"]["phases_ms"]["collective"] for rank in report["ranks"]} == {None}
    [gap] = [gap for gap in report["not_measured"] if gap["id"] == "rank_waits"]
    assert "side stream" in gap["why"]

    report = on_streams(BY_HAND.replace("ON_THE_SIDE", "False"), True).report
    assert waiting_ms(report) == pytest.approx([60, 0], abs=31)
    assert "rank_waits" not in [gap["id"] for gap in report["not_measured"]]


def test_fsdp1_s_wait_for_a_slow_card_is_measured(on_streams):
    job = on_streams(FSDP1.format(options=BF16[FSDP1]), True)
    assert (job.verdict["kind"], job.verdict["rank"]) == ("COMPUTE_STRAGGLER", 1)
    assert waiting_ms(job.report) == pytest.approx([90, 0], abs=3)
    assert job.report["model"]["parameters"] == 3 * 72
    assert "FULL_PRECISION" not in job.said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "setting"), [(FSDP1, "mixed_precision="), (FSDP2, "mp_policy=")], ids=["1", "2"]
)
def test_precision_is_judged_and_advised_in_fsdp_s_terms(on_streams, wrap, setting):
    job = on_streams(wrap.format(options=BF16[wrap]), False)
    assert job.said == ["COMPUTE_BOUND"]
    assert "mixed precision" not in job.verdict["fix"]
    job = on_streams(wrap.format(options={}), False)
    assert job.said == ["COMPUTE_BOUND", "FULL_PRECISION"]
    assert setting in job.verdict["fix"]


# ZeRO's ways, in a few lines: tests/rules/frameworks/test_deepspeed.py has the real one.
ENGINE = """
    import torch
    class DeepSpeedEngine(torch.nn.Module):
        def __init__(self, module, optimizer):
            super().__init__()
            self.module = module
            self.optimizer = optimizer
            self.initialize_optimizer_states()
        def initialize_optimizer_states(self):
            self.optimizer.step()
        def forward(self, x):
            return self.module(x)
        def backward(self, loss, afterwards):
            loss.backward()
            afterwards()
        def _take_model_step(self, overflows):
            for group in range(0 if overflows else 2):
                self.optimizer.step()
"""


def test_an_engine_s_update_is_one_step(virtual, project):
    project.write(ENGINE, name="site-packages/deepspeed/runtime/engine.py")
    project.write("", name="site-packages/deepspeed/__init__.py")
    steps = virtual(f"""
        sys.path.insert(0, "{project.path}/site-packages")
        from deepspeed.runtime.engine import DeepSpeedEngine
        net = Net(30)
        engine = DeepSpeedEngine(net, net.optimizer)
        for step, x in enumerate(batches(20)):
            engine.backward(engine(x).sum(), lambda: compute(5))
            engine._take_model_step(overflows=step < 3)
    """).report["steps"]
    assert steps["count"] == 20
    assert steps["phases_ms"]["backward"] == pytest.approx(25, abs=0.1)


BF16_NOTE = {"dtype": "bfloat16", "reduce_dtype": "bfloat16"}
FLOAT32_NOTE = {"dtype": "float32", "reduce_dtype": "float32"}
OF_DDP = "no_sync|compression hook"


@pytest.mark.parametrize(
    ("operation", "note", "advised", "not_advised"),
    [
        (
            "fsdp_reduce",
            {"title": "FSDP1", "stage": 3, **FLOAT32_NOTE},
            "MixedPrecision\\(",
            OF_DDP,
        ),
        ("fsdp_reduce", {"title": "FSDP1", "stage": 3, **BF16_NOTE}, "SHARD_GRAD_OP", "Mixed"),
        ("fsdp_gather", {"title": "FSDP2", "stage": 2, **BF16_NOTE}, "larger batch", "reshard"),
        (
            "fsdp_gather",
            {"title": "FSDP2", "stage": 3, "dtype": "bfloat16", "reduce_dtype": "float32"},
            "reduce_dtype=torch.bfloat16.*reshard_after_forward=False",
            "param_dtype",
        ),
        (
            "zero_reduce",
            {"title": "DeepSpeed", "stage": 2, "overlaps": False, **FLOAT32_NOTE},
            '"overlap_comm": true, or "bf16"',
            OF_DDP,
        ),
        (
            "zero_gather",
            {"title": "DeepSpeed", "stage": 3, **BF16_NOTE},
            '"stage": 2',
            "overlap_comm|bf16|accumulation",
        ),
        ("zero_reduce", {"title": "DeepSpeed", **BF16_NOTE}, "gradient_accumulation_steps", OF_DDP),
        ("all_gather", {"title": "FSDP2", "stage": 3, **FLOAT32_NOTE}, "16-bit tensors", "Mixed"),
    ],
)
def test_traffic_is_cut_by_settings_that_are_off(tmp_path, operation, note, advised, not_advised):
    cluster = Cluster(2, steps=20)
    cluster.communication_ms = 80
    cluster.write(lambda node: tmp_path)
    run = read_run(tmp_path)
    for process in run.processes:
        process.collectives = dict.fromkeys(process.collectives, Collective(operation, None))
        process.notes = lambda name: [note] * (name == "framework")
    verdict = diagnose_run(run).report["verdict"]
    assert verdict["kind"] == "COMMUNICATION_BOUND"
    assert re.search(advised, verdict["fix"])
    assert not re.search(not_advised, verdict["fix"])


def noted(**settings):
    return f"""
        from whyidle.probe.recorder import recorder
        recorder.note("framework", **{settings})
    """


OFFLOADED = """
    net = Net(30, "sim")
    class AdamW(torch.optim.Optimizer):
        def step(self):
            simulator.stream.drain()
            compute(40)
    net.optimizer = AdamW([nn.Parameter(torch.ones(100))], {})
    for x in batches(20):
        learn(net, net(x.to("sim", non_blocking=True)))
"""


@pytest.mark.parametrize(
    ("title", "advised"),
    [
        ("DeepSpeed", 'remove "offload_optimizer".*DeepSpeedCPUAdam'),
        ("FSDP2", "remove offload_policy=CPUOffloadPolicy"),
    ],
)
def test_an_offloaded_optimizer(virtual, title, advised):
    job = virtual(noted(title=title, stage=3, offloads=True), OFFLOADED)
    assert job.said[0] == "OPTIMIZER_BOUND on_cpu"
    assert re.search(advised, job.verdict["fix"])


@pytest.mark.parametrize(
    ("source", "settings", "advised", "not_advised"),
    [
        (TRAIN.format(batch=256), BF16_NOTE, "train_micro_batch_size_per_gpu", "autocast|bf16"),
        (TRAIN.format(batch=256), FLOAT32_NOTE, '"bf16": {"enabled": true}', "autocast"),
        (
            "net = build(320).to('sim'); ends(lambda: train(net, adam(net), 1))",
            {"stage": 2, **FLOAT32_NOTE},
            "offload_optimizer",
            "FSDP|8-bit",
        ),
    ],
    ids=["bf16", "float32", "state"],
)
def test_out_of_memory_under_deepspeed(virtual, source, settings, advised, not_advised):
    job = virtual(OUT_OF_MEMORY, noted(title="DeepSpeed", **settings), f"limit_memory(8); {source}")
    assert job.said[0] == "MEMORY_PRESSURE device"
    assert re.search(advised, job.verdict["fix"])
    assert not re.search(not_advised, job.verdict["fix"])


FSDP1_WEIGHTS = """
    import hashlib
    from support.ranks import *
    from support.sharding import fsdp1
    from torch.distributed.fsdp import MixedPrecision, ShardingStrategy

    def train(rank, options):
        torch.manual_seed(0)
        net = fsdp1(nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 8)), **options)
        optimizer = torch.optim.AdamW(net.parameters())
        torch.manual_seed(rank)
        for x in batches(8):
            with net.no_sync():
                net(x).sum().backward()
            learn(optimizer, net(x))
        weights = torch.cat([weight.detach().flatten() for weight in net.parameters()])
        if rank:
            print(hashlib.sha256(weights.numpy().tobytes()).hexdigest(), flush=True)

    SET_UPS = [
        {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)},
        {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    ]
    on_ranks(2, lambda rank: [train(rank, options) for options in SET_UPS])
"""


@pytest.mark.slow
def test_fsdp1_s_weights_are_the_same_to_the_bit(project):
    project.write(PRELUDE, FSDP1_WEIGHTS)
    bare = project.call(sys.executable, "train.py")
    assert bare.returncode == 0, bare.stderr
    (project.path / "store").unlink(missing_ok=True)
    summary = project.record("train.py")
    assert project.result.stdout == bare.stdout != ""
    assert summary["steps"]["count"] == 16
    assert "missing_no_sync" not in [found["cause"] for found in summary["findings"]]


ACCUMULATES = """
    import contextlib
    nccl.network.latency_s = 0.03

    def train(rank):
        Layer.ms = 20
        net = wrap(nn.Sequential(Layer(64, 64), Layer(64, 64)).to("sim"))
        optimizer = sgd(net)
        x = torch.ones(4, 64).to("sim")
        for step in range(10):
            for is_last in (False, False, True):
                syncing = contextlib.nullcontext()
                if IS_FIXED and hasattr(net, "set_requires_gradient_sync"):
                    net.set_requires_gradient_sync(is_last)
                elif IS_FIXED and not is_last:
                    syncing = net.no_sync()
                with syncing:
                    net(x).sum().backward()  # blame
            optimizer.step()
            optimizer.zero_grad()
        torch.sim.synchronize()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "call"), [(FSDP1, "no_sync()"), (FSDP2, "set_requires_gradient_sync(")], ids=["1", "2"]
)
def test_fsdp_that_reduces_in_every_micro_batch(virtual, wrap, call):
    parts = ON_STREAMS, wrap.format(options={}), ACCUMULATES, RUN
    job = virtual("IS_FIXED = False", *parts)
    assert (job.verdict["cause"], job.verdict["where"]) == ("missing_no_sync", job.line())
    assert "3 times" in job.verdict["evidence"] and call in job.verdict["fix"]
    fixed = virtual("IS_FIXED = True", *parts)
    assert "COMMUNICATION_BOUND missing_no_sync" not in fixed.said
    assert job.verdict["speedup"] == pytest.approx(job.step_ms / fixed.step_ms, rel=0.25)
