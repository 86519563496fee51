"""The real DeepSpeed: exact steps, the model's figures, waits on side streams, and no harm."""

import importlib.util
import re
import sys

import pytest
from support.jobs import PRELUDE, environment
from support.scripts import Scripts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed"),
]

STEPS = 14
WEIGHTS = 8 * 64 + 64 + 64 * 8 + 8
JOB = f"""
    import hashlib
    from support.ranks import *
    from support.sharding import *
    import_deepspeed()

    def train_one(rank, stage, config):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 8))
        engine = zero(net, stage, **config)
        dtype = next(net.parameters()).dtype
        torch.manual_seed(rank)
        for x in batches({STEPS} * engine.gradient_accumulation_steps()):
            if "fp16" in config and engine.global_steps == 1:
                x *= 1e9
            engine.backward(engine(x.to(dtype)).float().square().mean())
            engine.step()
        assert engine.global_steps == {STEPS}
        assert bool(engine.skipped_steps) == ("fp16" in config)
        shards = [getattr(p, "ds_tensor", p).detach().flatten().float() for p in net.parameters()]
        digest = hashlib.sha256(torch.cat(shards).numpy().tobytes()).hexdigest()
        os.write(1, f"weights {{rank}} {{digest}}\\n".encode())

    on_ranks(2, lambda rank: [train_one(rank, *each) for each in SET_UPS])
"""
BF16 = {"bf16": {"enabled": True}}
OVERFLOWS = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}
ACCUMULATES = {"gradient_accumulation_steps": 3, "gradient_clipping": 1.0}
OWN_ADAM = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
SET_UPS = [
    (0, ACCUMULATES),
    (0, OVERFLOWS),
    (1, BF16 | ACCUMULATES),
    (2, OVERFLOWS | OWN_ADAM),
    (2, ACCUMULATES),
    (3, BF16 | ACCUMULATES),
    (3, OVERFLOWS),
]


@pytest.fixture(scope="module")
def server():
    server = Scripts(environment(DS_ACCELERATOR="cpu"), "deepspeed")
    yield server
    server.close()


@pytest.fixture
def virtual(server, project):
    return lambda *parts: server.run(project, parts, virtual=True)


@pytest.mark.parametrize(("stage", "config"), SET_UPS)
def test_steps_and_the_model_s_figures(server, project, stage, config):
    report = server.run(project, [f"SET_UPS = [({stage}, {config})]", JOB], virtual=False).report
    assert [rank["steps"]["count"] for rank in report["ranks"]] == [STEPS] * 2
    assert all(report["steps"]["phases_ms"][name] for name in ("backward", "collective"))
    assert "no_sync" not in str(report["findings"])
    model = report["model"]
    assert model["parameters"] == WEIGHTS
    # Each product, its weight's gradient, and for the second layer its input's.
    flops = 5 * 2 * 4 * 8 * 64 * config.get("gradient_accumulation_steps", 1)
    assert model["flops_per_step"] == pytest.approx(flops, rel=0.02)
    is_16_bit = bool({"bf16", "fp16"} & config.keys())
    weight_bytes = WEIGHTS * (2 if is_16_bit else 4) / (2 if stage == 3 else 1)
    assert model["memory"]["parameters"] == pytest.approx(weight_bytes, rel=0.05)
    # Adam's two moments and, unless it updates the model's own weights, a float32 copy of them.
    state_bytes = 4 * WEIGHTS * (3 if stage or is_16_bit else 2) / (2 if stage else 1)
    if "fp16" not in config:  # It may be sampled before its first update.
        assert model["memory"]["optimizer"] == pytest.approx(state_bytes, rel=0.05)
    # At most, a bucket holds all of them beside this rank's accumulated half.
    assert 0 < model["memory"]["gradients"] <= 4 * WEIGHTS * 1.5 * 1.05


def test_weights_are_the_same_to_the_bit(project):
    project.write(PRELUDE, f"SET_UPS = {SET_UPS}", JOB)
    bare = project.call(sys.executable, "train.py")
    assert bare.returncode == 0, bare.stderr
    (project.path / "store").unlink(missing_ok=True)
    project.record("train.py")
    bare_digests, digests = (
        sorted(re.findall(r"weights \d \w+", result.stdout)) for result in (bare, project.result)
    )
    assert digests == bare_digests
    assert len(digests) == 2 * len(SET_UPS)


ACCELERATE = """
    from support.ranks import *
    from support.sharding import import_deepspeed
    import_deepspeed()
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.utils import DummyOptim

    def train(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**5, "reduce_scatter": False},
            "optimizer": {"type": "Muon", "params": {"torch_adam": True}},
        }
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
        net, optimizer = accelerator.prepare(model, DummyOptim(model.parameters()))
        for x in batches(24):
            with accelerator.accumulate(net):
                accelerator.backward(net(x).square().mean())
                optimizer.step()
        assert net.global_steps == 12
    on_ranks(2, train)
"""


def test_its_own_optimizer_through_accelerate(server, project):
    report = server.run(project, [ACCELERATE], virtual=False).report
    assert [rank["steps"]["count"] for rank in report["ranks"]] == [12, 12]


ON_STREAMS = """
    from support import nccl
    from support.ranks import on_ranks
    from support.sharding import *
    put_deepspeed_on_the_simulator()
    simulator.card["major"] = 8

    class Layer(nn.Linear):
        def forward(self, x):
            simulator.stream.launch(self.ms / 1000)
            return super().forward(x)

    def train(rank):
        Layer.ms = 40 + {extra_ms} * rank
        net = nn.Sequential(*(Layer(8, 8) for _ in range(3))).to("sim")
        engine = zero(net, {stage}, {{"overlap_comm": True}}, bf16={{"enabled": True}})
        for x in batches(20):
            engine.backward(engine(x.bfloat16().to("sim", non_blocking=True)).float().sum())
            engine.step()
        torch.sim.synchronize()
    on_ranks(2, train)
"""


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_wait_for_a_slow_card_is_measured_behind_side_streams(virtual, stage):
    report = virtual(ON_STREAMS.format(stage=stage, extra_ms=30)).report
    assert (report["verdict"]["kind"], report["verdict"]["rank"]) == ("COMPUTE_STRAGGLER", 1)
    assert [rank["waiting_ms"] for rank in report["ranks"]] == pytest.approx([90, 0], abs=3)


def test_even_ranks_in_bf16_are_healthy(virtual):
    assert virtual(ON_STREAMS.format(stage=3, extra_ms=0)).said == ["COMPUTE_BOUND"]


TRAINER = """
    from support.sharding import import_deepspeed
    import_deepspeed()
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    store = f"file://{os.getcwd()}/store"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": {"stage": STAGE, "reduce_bucket_size": 10**5},
    }
    options = {"max_steps": 12, "gradient_accumulation_steps": 2, "save_strategy": "no"}
    arguments = TrainingArguments("out", deepspeed=config, report_to="none", **options)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (400, 8))]
    trainer = Trainer(net, arguments, train_dataset=rows)
    weights = net.num_parameters()
    trainer.train()
    print("engine", trainer.model_wrapped.global_steps, weights)
"""


@pytest.mark.parametrize("stage", [2, 3])
def test_through_trainer_and_accelerate(project, stage):
    summary = project.train(f"STAGE = {stage}", TRAINER)
    steps, weights = map(int, project.result.stdout.rpartition("engine")[2].split())
    assert summary["steps"]["count"] == steps == 12
    assert summary["model"]["parameters"] == weights
