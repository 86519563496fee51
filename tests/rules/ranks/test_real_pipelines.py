"""Real pipelines over gloo and over the simulator's NCCL, on the virtual clock."""

import importlib.util
import sys

import pytest
from support.jobs import PRELUDE
from support.pipeline_job import BY_HAND, SCHEDULES, source

ON_GLOO = """
    from support.ranks import on_ranks
    on_ranks(len(stage_ms) * replicas, train)
"""
ON_THE_VIRTUAL_CLOCK = """
    import support.virtual_transfers
    work, pause = compute, block
    torch.__future__.set_swap_module_params_on_conversion(False)  # Only the simulator needs it.
"""
slow = pytest.mark.slow


@pytest.fixture
def gloo(virtual):
    return lambda name, settings="": virtual(source(name, settings), ON_THE_VIRTUAL_CLOCK, ON_GLOO)


def said(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return [(each["kind"], each["cause"], each["rank"], each["where"]) for each in found]


def assert_whole_batches(report):
    for rank in report["ranks"]:
        steps = rank["steps"]
        assert steps["count"] == 12
        assert steps["samples_per_s"] * steps["time_ms"]["mean"] / 1000 == pytest.approx(16)


def assert_forecast(before, after):
    verdict = before.verdict
    forecast = verdict["fix_speedup"] or verdict["speedup"]
    assert forecast == pytest.approx(before.step_ms / after.step_ms, rel=0.1)


def test_a_schedule_says_where_it_was_made_and_where_its_steps_end(gloo):
    job = gloo("GPipe", "microbatches = 1; has_an_optimizer = False")
    assert said(job.report) == [("PIPELINE_BUBBLE", "few_microbatches", None, job.line("# made"))]
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.01)
    assert_whole_batches(job.report)


@slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_slow_stage_and_its_fix(gloo, name):
    job = gloo(name, "stage_ms = [30, 210]")
    assert said(job.report) == [("PIPELINE_BUBBLE", "uneven_stages", 1, job.line("# costliest"))]
    healthy = gloo(name)
    assert not said(healthy.report)
    assert_whole_batches(healthy.report)
    assert_forecast(job, healthy)


@slow
@pytest.mark.parametrize(("name", "few"), [("1F1B", 4), ("Interleaved1F1B", 1), (BY_HAND, 2)])
def test_few_microbatches_and_their_fix(gloo, name, few):
    job = gloo(name, f"stage_ms = [120] * 4; microbatches = {few}")
    assert [found[1] for found in said(job.report)] == ["few_microbatches"]
    assert_forecast(job, gloo(name, "stage_ms = [120] * 4; microbatches = 16"))


@slow
@pytest.mark.parametrize("name", ["1F1B", "InterleavedZeroBubble", BY_HAND])
def test_weights_and_random_state_keep_their_bits(project, real, name):
    parts = source(name, "stage_ms = [0, 0]"), ON_GLOO
    job = real(*parts)
    assert all(process.sampled_us for process in job.run.processes if process.world_size)
    project.write(PRELUDE, *parts)
    assert not project.call(sys.executable, "train.py").returncode
    for state in ("state0", "state1"):
        assert (project.path / state).read_text() == (job.script.parent / state).read_text()


@slow
@pytest.mark.parametrize("name", ["1F1B", BY_HAND])
@pytest.mark.parametrize("settings", ["trains = False", "has_an_optimizer = False"])
def test_microbatches_are_no_steps(gloo, name, settings):
    job = gloo(name, f"stage_ms = [60, 360, 60]; {settings}")
    assert_whole_batches(job.report)
    assert said(job.report) == [("PIPELINE_BUBBLE", "uneven_stages", 1, job.line("# costliest"))]


@slow
@pytest.mark.parametrize("name", ["GPipe", BY_HAND])
def test_host_work_gets_its_own_cause(gloo, name):
    job = gloo(name, "fetch_ms = 200")
    assert said(job.report) == [("INPUT_BOUND", "storage", 0, job.line("# fetch"))]
    job = gloo(name, "log_ms = 200")
    assert said(job.report) == [("RESIDUAL_HEAVY", "logging", 1, job.line("# log"))]


@slow
@pytest.mark.parametrize("name", ["1F1B", BY_HAND])
def test_replicas_of_a_pipeline(gloo, name):
    job = gloo(name, "replicas = 2; stage_ms = [60, 420]")
    assert job.verdict["cause"] == "uneven_stages"
    assert job.verdict["ranks"] == [1, 3]
    assert_whole_batches(job.report)


@slow
def test_a_traced_model_with_evaluation(virtual):
    job = virtual(ON_THE_VIRTUAL_CLOCK, """
        from torch.distributed import pipelining
        from support.ranks import on_ranks
        def train(rank):
            net = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
            x = torch.ones(16, 32)
            split = {"1": pipelining.SplitPoint.BEGINNING}
            pipe = pipelining.pipeline(net, (x[:2],), split_spec=split)
            stage = pipe.build_stage(rank, torch.device("cpu"))
            stage.submod.register_forward_hook(lambda *_: compute(2 + 12 * rank))
            schedule = pipelining.ScheduleGPipe(stage, 8, nn.MSELoss())
            optimizer = sgd(stage.submod)
            for step in range(12):
                schedule.step(*[x] * (rank == 0), target=x)
                optimizer.step()
                if step == 6:
                    schedule.eval(*[x] * (rank == 0), target=x)
        on_ranks(2, train)
    """)  # fmt: skip
    assert [found[:3] for found in said(job.report)] == [("PIPELINE_BUBBLE", "uneven_stages", 1)]
    assert_whole_batches(job.report)
    assert job.report["steps"]["validation_ms"]


DEEPSPEED = """
    os.environ.update(DS_ACCELERATOR="cpu")
    import deepspeed
    deepspeed.ops.__compatible_ops__.clear()  # Compile nothing.

    def train(rank):
        os.environ.update(LOCAL_RANK=str(rank))
        deepspeed.init_distributed("gloo")
        layers = [Part(ms) for ms in stage_ms]
        net = deepspeed.PipelineModule(layers, 2, loss_fn=loss_of, partition_method="uniform")
        config = dict(train_batch_size=ROWS, gradient_accumulation_steps=microbatches)
        optimizer = sgd(net)
        engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)  # engine
        batches = ((x, x) for x in DataLoader(Rows(), ROWS // microbatches))
        for _ in range(STEPS):
            engine.train_batch(batches)
"""


@slow
def test_deepspeed(virtual):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")

    def run(settings):
        return virtual(source(BY_HAND, settings), DEEPSPEED, ON_THE_VIRTUAL_CLOCK, ON_GLOO)

    healthy = run("")
    assert not said(healthy.report)
    assert_whole_batches(healthy.report)
    job = run("microbatches = 1")
    assert said(job.report) == [("PIPELINE_BUBBLE", "few_microbatches", None, job.line("# engine"))]
    assert "gradient_accumulation_steps" in job.verdict["fix"]
    assert_forecast(job, healthy)
    job = run("stage_ms = [30, 210]")
    assert said(job.report) == [("PIPELINE_BUBBLE", "uneven_stages", 1, job.line("# costliest"))]
    assert_forecast(job, healthy)


ON_SIMULATED_NCCL = """
    from support.nccl_ranks import on_ranks, simulator
    device = torch.device("sim")
    def work(ms):
        simulator.stream.launch(ms / 1000)  # kernel
    def in_turn(parts, stage, group):
        def step(batch):
            rank, pending = dist.get_rank(), []
            for turn in range(microbatches):
                x = torch.ones(ROWS // microbatches, WIDTH, device=device)
                if stage:
                    dist.recv(x, 0)
                pending.append((x.requires_grad_(), parts[0](x)))
                if not stage:
                    dist.send(pending[-1][1].detach(), 1)
            for x, y in pending:
                if stage:
                    loss_of(y).backward()
                    dist.send(x.grad, 0)
                else:
                    grad = torch.ones_like(y)
                    dist.recv(grad, 1)  # receive
                    y.backward(grad)
        return step
    by_hand = in_turn
    def train_and_drain(rank):
        train(rank)
        simulator.stream.drain()
    on_ranks(2, train_and_drain)
"""


@slow
def test_where_the_stream_waits_and_the_host_runs_ahead(virtual):
    def run(settings):
        return virtual(source(BY_HAND, settings), ON_SIMULATED_NCCL)

    healthy = run("")
    assert healthy.report["steps"]["clock"] == "device"
    assert not said(healthy.report)
    assert_whole_batches(healthy.report)
    job = run("microbatches = 1")
    assert said(job.report) == [
        ("PIPELINE_BUBBLE", "few_microbatches", None, job.line("# receive"))
    ]
    assert_forecast(job, healthy)
    job = run("stage_ms = [30, 210]")
    assert said(job.report) == [("PIPELINE_BUBBLE", "uneven_stages", 1, job.line("# kernel"))]
    assert_forecast(job, healthy)
