"""A hook that fails, or whose name torch lacks, warns once, and the report says what was lost."""

import ast
import importlib.util
import sys

import pytest
from support.jobs import PRELUDE, ROOT, WHYIDLE, Project

from whyidle.journal import marks

# Every hook and guard of that name raises.
SABOTAGE = """
    from whyidle.probe import guard
    from whyidle.probe.hooks import wrap
    def fail(*_):
        raise RuntimeError("injected")
    def sabotaged(run):
        return lambda self, action, *args: run(self, fail if self.name == NAME else action, *args)
    guard.Guard.run = sabotaged(guard.Guard.run)
    wrap.never_compile(guard.Guard.run)
    def kinds(base):
        return [base, *(kind for child in base.__subclasses__() for kind in kinds(child))]
    from whyidle.probe.hooks import copies
    from whyidle.probe.hooks import prefetch_thread
    for kind in kinds(wrap.Hook):
        if getattr(kind, "name", None) == NAME:
            setattr(kind, PART, fail)
    os.dup2(os.open("said", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
"""
EVERYTHING = """
    import threading, whyidle
    from concurrent.futures import ThreadPoolExecutor
    from support import simulator
    from whyidle.probe.hooks import graphs
    graphs.watch(simulator.Graph)
    torch.autograd.set_detect_anomaly(False)
    optimizer = sgd(model.to("sim"))
    def double(x):
        with torch.autocast("cpu"):
            return 2 * x
    double = torch.compile(double, backend="eager") if "compil" in NAME else double
    with ThreadPoolExecutor(1) as pool:
        for workers in (0, 1):
            iterator = iter(batches(6, num_workers=workers))
            for turn in range(6):
                x = pool.submit(next, iterator).result() if turn == 5 else next(iterator)
                loss = model(double(x[: 2 + workers]).to("sim")).sum()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                loss.item(), whyidle.step(), time.sleep(0.005)
            threading.Event().wait(0.001)  # The future may have been ready, and not waited for.
    graph = simulator.Graph()
    graph.capture_begin(), graph.capture_end(), graph.replay()
    open("weights", "w").write(str([weight.tolist() for weight in model.cpu().parameters()]))
"""


def _names_in_the_source():
    for path in (ROOT / "src/whyidle/probe").rglob("*.py"):
        if path.parent.name == "trial":  # There, a failure must end the job.
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            is_a_guard = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
                ("Guard", "Periodic")
            )
            if is_a_guard and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value, "describe"
            elif isinstance(node, ast.ClassDef):
                for line in node.body:
                    if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "name":
                        yield from ((line.value.value, part) for part in ("describe", "finish"))


# These run in other processes, or only with other packages or flags. Below, each fails to install.
ELSEWHERE = {
    *("waits between ranks", "which rank failed", "generate()", "the profile"),
    *("start-up", "steps for --steps and --duration", "the environment's steps"),
    *(
        "this version of PyTorch",
        "how the process ends",
        "workers' memory",
        "workers' copied pages",
    ),
}
ON_RANKS = {
    *("DeepSpeed's steps", "the sharding's settings", "waits for side streams"),
    *("functional collectives", "the names of a mesh's dimensions", "pipeline schedules"),
    "where the device waits",
}
CASES = sorted(
    {(marks.DEVICE_CLOCK_HOOK, "describe")}
    | {case for case in _names_in_the_source() if case[0] not in ELSEWHERE | ON_RANKS}
)


def train(scripts, project, name, part):
    script = project.write(PRELUDE, f"NAME, PART = {name!r}, {part!r}", SABOTAGE, EVERYTHING)
    scripts.ask(project.path, script=str(script), env={})
    return (project.path / "weights").read_text()


@pytest.fixture(scope="module")
def healthy_weights(simulator_scripts, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("healthy"))
    return train(simulator_scripts, project, "no hook", "describe")


@pytest.mark.parametrize(("name", "part"), CASES)
def test_each_hook_in_turn(simulator_scripts, project, healthy_weights, name, part):
    weights = train(simulator_scripts, project, name, part)
    said, summary = (project.path / "said").read_text(), project.summary()
    assert f"stopped measuring {name} (RuntimeError: injected)" in said
    # Each process speaks for itself, and the loader has a worker.
    in_the_worker = name in ("the inside of the loader", "stack samples")
    assert said.count("stopped measuring") <= 1 + in_the_worker
    assert name in [gap["what"] for gap in summary["not_measured"]]
    assert summary["steps"]["count"] == 12
    assert weights == healthy_weights


EVERY_PARALLELISM = """
    from support.ranks import *
    from support.sharding import import_deepspeed, zero
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
    import_deepspeed()

    if "WHYIDLE_RUN" in os.environ:  # After the imports, so that the hooks are in place.
        from whyidle.probe import guard
        def fail(*_):
            raise RuntimeError("injected")
        run = guard.Guard.run
        def sabotaged(self, action, *args):
            return run(self, fail if self.name in NAMES else action, *args)
        guard.Guard.run = sabotaged

    def train(rank):
        torch.manual_seed(0)
        nets = nn.ModuleList(Net(forward_s=0.02) for _ in range(4))
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        sharded(nets[0])
        parallelize_module(nets[1][1], mesh, RowwiseParallel(input_layouts=Replicate()))
        stage = PipelineStage(nets[2], rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
        engine = zero(nets[3], 2)
        optimizers = [sgd(net) for net in nets[:3]]
        for x in batches(12):
            learn(optimizers[0], nets[0](x))
            learn(optimizers[1], nets[1](x))
            schedule.step(target=x) if rank else schedule.step(x)
            optimizers[2].step()
            engine.backward(engine(x).square().mean())
            engine.step()
        weights = [getattr(p, "_local_tensor", p).tolist() for p in nets.parameters()]
        open(f"weights{rank}", "w").write(str(weights))

    on_ranks(2, train)
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_all_hooks_of_ranks_at_once(project):
    def weights_after(*launcher):
        result = project.call(*launcher, "train.py")
        assert result.returncode == 0, result.stderr
        (project.path / "store").unlink(missing_ok=True)
        return [(project.path / f"weights{rank}").read_text() for rank in range(2)]

    project.write(PRELUDE, f"NAMES = {ON_RANKS}", EVERY_PARALLELISM)
    assert weights_after(sys.executable) == weights_after(*WHYIDLE, "run", "--out", "run")
    assert {gap["what"] for gap in project.summary()["not_measured"]} >= ON_RANKS


@pytest.mark.parametrize(
    ("removal", "name"),
    [
        ("del torch._C._dynamo.eval_frame.set_eval_frame", "this version of PyTorch"),
        ("del torch.utils.data._utils.fetch._IterableDatasetFetcher", "the inside of the loader"),
        ("del torch.distributed.distributed_c10d._update_default_pg", "waits between ranks"),
        (
            "del sys.modules['torch.multiprocessing.spawn'].ProcessExitedException",
            "which rank failed",
        ),
        ("sys.modules['transformers.generation.utils'] = os", "generate()"),
        ("del torch.cuda.CUDAGraph", "CUDA graphs"),
        ("del torch.amp.GradScaler", "optimizer"),
        ("del torch._dynamo.callback_handler", "time spent compiling"),
    ],
)
def test_a_name_that_torch_lacks_costs_only_its_hook(scripts, project, removal, name):
    source = """
        import whyidle
        for x in batches(12):
            model(x).sum().backward()
            whyidle.step()
    """
    script = project.write(PRELUDE, source)
    scripts.ask(
        project.path, script=str(script), env={}, before=f"import os, sys, torch; {removal}"
    )
    summary = project.summary()
    assert [gap["what"] for gap in summary["not_measured"] if "hook" in gap["why"]] == [name]
    assert summary["steps"]["count"] == 12
