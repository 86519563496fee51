"""However ranks are started, they make one run with one report."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support.jobs import PRELUDE, ROOT, WHYIDLE, environment
from support.namespaces import isolated, two_nodes
from support.slurm import slurm_start_up

RUN = shlex.join([*WHYIDLE, "run"])
EXAMPLE = ROOT / "examples" / "ddp.py"

DATA = """
    class Rows(Dataset):
        def __init__(self, rank, batches=12):
            self.rank, self.batches = rank, batches
        def __len__(self):
            return 4 * self.batches
        def __getitem__(self, index):
            time.sleep(0.05 * (self.rank == 1))  # blame
            return torch.ones(8)
"""


def assert_rank_1_is_late(summary, steps=12):
    counts = [(rank["rank"], rank["steps"]["count"]) for rank in summary["ranks"]]
    assert (summary["status"], counts) == ("complete", [(0, steps), (1, steps)])
    verdict = summary["verdict"]
    assert (verdict["kind"], verdict["cause"], verdict["rank"]) == ("INPUT_STRAGGLER", "storage", 1)


def samplers(run):
    journals = (run / "recordings").glob("launcher*.journal")
    return sorted(b'"note":"host"' in file.read_bytes() for file in journals)


def test_torchrun_with_workers_and_an_elastic_restart(project):
    project.write(PRELUDE, DATA, """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        rank, store = int(os.environ["RANK"]), f"file://{os.getcwd()}/store{attempt}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = sgd()
        for step, x in enumerate(DataLoader(Rows(rank), 4, num_workers=1)):
            if (attempt, rank, step) == ("0", 0, 3):
                os.kill(os.getpid(), 9)
            model(x).sum().backward()
            optimizer.step()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """)  # fmt: skip
    summary = project.record("--nproc-per-node", "2", "train.py", env={"PET_MAX_RESTARTS": "1"})
    assert_rank_1_is_late(summary)
    assert summary["verdict"]["where"] == project.line_of("# blame")
    assert (summary["job"]["name"], summary["distributed"]["restarts"]) == ("train.py", 1)
    (died,) = (found for found in summary["findings"] if found["kind"] == "RANK_DIED")
    assert (died["rank"], died["cause"]) == (0, "restarted")
    assert "SIGKILL" in died["evidence"]


@pytest.mark.parametrize("shared", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_two_nodes_in_two_network_namespaces(project, shared):
    commands = [
        f"{RUN} --out {'run' if shared else f'node{node}'} --nnodes 2 --node-rank {node} "
        f"--nproc-per-node 1 --master-addr 10.0.0.1 --master-port 29500 {EXAMPLE} --steps 12 "
        "--slow-rank 1"
        for node in (0, 1)
    ]
    result = project.call(*two_nodes(*commands), env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 0, result.stderr
    if shared:
        summary = project.summary()
        assert result.stderr.count("INPUT STRAGGLER") == 1
        assert samplers(project.path / "run") == [True, True]
        assert not (project.path / "run-2").exists()
    else:
        assert project.summary("node0")["distributed"]["missing_ranks"] == [1]
        summary = json.loads(project.whyidle("report", "--json", "node0", "node1").stdout)
    assert_rank_1_is_late(summary)
    assert [rank["host"] for rank in summary["ranks"]] == ["node0", "node1"]


@pytest.mark.slow
def test_a_whole_slow_node(project):
    project.write(PRELUDE, DATA, """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        optimizer = sgd()
        for x in DataLoader(Rows(int(os.environ["GROUP_RANK"])), 4):
            model(x).sum().backward()
            optimizer.step()
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """)  # fmt: skip
    options = "--nnodes 2 --nproc-per-node 2 --master-addr 10.0.0.1 --master-port 29500"
    commands = (f"{RUN} {options} --node-rank {node} train.py" for node in (0, 1))
    result = project.call(*two_nodes(*commands))
    assert result.returncode == 0, result.stderr
    (run,) = project.path.glob("whyidle-runs/job-*")
    verdict = project.summary(run)["verdict"]
    assert (verdict["kind"], verdict["ranks"]) == ("INPUT_STRAGGLER", [2, 3])
    assert "On host node1" in verdict["evidence"] and "whole node" in verdict["evidence"]


def test_a_launcher_for_each_task_shares_a_folder_and_a_sampler(project):
    def start(step):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": "3"}
        code = "import os, time\nwhile len(os.listdir('up')) < 4: time.sleep(0.05)"
        code = f"import os; open(f'up/{{os.getpid()}}', 'w')\n{code}\ntime.sleep(0.5)"
        command = [*WHYIDLE, "run", "-c", code]
        options = {"cwd": project.path, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=environment(**slurm), **options)

    (project.path / "up").mkdir()
    said = [task.communicate()[1] for task in [start(step) for step in "0001"]]
    assert sum("Saved in" in text for text in said) == 2
    first, second = sorted(project.path.glob("whyidle-runs/slurm-7.*"))
    assert (samplers(first), samplers(second)) == ([False, False, True], [True])


WEIGHTS = """
    import hashlib, warnings
    from torch import distributed as dist
    from torch.distributed import all_reduce
    from support.jobs import SHARDS_ON_THE_CPU
    fully_shard = nn.parallel.DistributedDataParallel
    if SHARDS_ON_THE_CPU:
        from torch.distributed.fsdp import fully_shard
    from torch._dynamo.utils import counters
    warnings.simplefilter("always")
    DDP = nn.parallel.DistributedDataParallel

    def train(wrap, rank):
        torch.manual_seed(0)
        net = wrap(nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 8)))
        optimizer = sgd(net)
        torch.manual_seed(rank)
        for x in batches(4):
            loss = net(x).square().mean()
            loss.backward()
            optimizer.step()
            all_reduce(loss.detach(), async_op=True).wait()
        weights = [getattr(p, "to_local", p.detach)().flatten() for p in net.parameters()]
        return hashlib.sha256(torch.cat(weights).detach().numpy().tobytes()).hexdigest()

    @torch.compile(backend="eager", fullgraph=True)
    def total(x):
        all_reduce(x)
        return x + 1

    def main(rank):
        store = f"file://{os.getcwd()}/store{os.getppid()}"
        dist.init_process_group("gloo", store, rank=rank, world_size=3)
        compiled = lambda net: torch.compile(DDP(net), backend="eager")
        static = lambda net: DDP(net, static_graph=True)
        seen = [train(wrap, rank) for wrap in (DDP, static, fully_shard, compiled)]
        seen += [total(torch.ones(2)).tolist(), dict(counters["stats"]), dict(counters["frames"])]
        if rank == 2:
            print(seen, sum(counters["graph_break"].values()), flush=True)
        dist.barrier()
        os._exit(0)  # Destroying the group here can hang torch 2.4, bare too.

    torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""


def test_weights_and_graphs_are_the_same_bare_and_wrapped(project):
    project.write(PRELUDE, WEIGHTS)
    bare = project.call(sys.executable, "train.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert bare.returncode == 0, bare.stderr
    summary = project.record("train.py", env={"CUDA_VISIBLE_DEVICES": ""})
    assert project.result.stdout == bare.stdout != ""
    assert project.result.stderr.count("Warning") == bare.stderr.count("Warning")
    assert summary["steps"]["phases_ms"]["collective"] > 0


@pytest.mark.slow
def test_spawn(project):
    project.write(PRELUDE, DATA, """
        def main(rank):
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
            net, optimizer = nn.parallel.DistributedDataParallel(model), sgd()
            for x in DataLoader(Rows(rank), 4):
                net(x).sum().backward()
                optimizer.step()
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            model(torch.ones(8))
            torch.multiprocessing.spawn(main, nprocs=2)
    """)  # fmt: skip
    assert_rank_1_is_late(project.record("train.py"))


@pytest.mark.slow
def test_accelerate_launch(project):
    project.write(PRELUDE, DATA, """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        loader = DataLoader(Rows(accelerator.process_index, 24), 4)
        model, optimizer, loader = accelerator.prepare(model, sgd(), loader)
        for x in loader:
            accelerator.backward(model(x).sum())
            optimizer.step()
        accelerator.wait_for_everyone()
        accelerator.end_training()
    """)  # fmt: skip
    # Without MPI, Accelerate starts several processes only under this flag.
    launch = f"{sys.executable} -m accelerate.commands.launch --multi_gpu --num_processes 2"
    result = project.call(*isolated(f"hostname localhost; {RUN} --out run -- {launch} train.py"))
    assert result.returncode == 0, result.stderr
    assert_rank_1_is_late(project.summary())


@pytest.mark.slow
def test_lightning_starts_its_own_ranks(project):
    project.write(PRELUDE, DATA, """
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, x):
                loss = self.net(x).sum()
                self.log("loss", loss, sync_dist=True)
                return loss
            def train_dataloader(self):
                return DataLoader(Rows(self.global_rank, 24), 4)
            def configure_optimizers(self):
                return sgd(self)
        options = dict(accelerator="cpu", devices=2, strategy="ddp", logger=False)
        lightning.Trainer(max_epochs=1, **options).fit(Module())
    """)  # fmt: skip
    result = project.call(*isolated(f"hostname localhost; {RUN} --out run train.py"))
    assert result.returncode == 0, result.stderr
    assert_rank_1_is_late(project.summary())


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [True, False])
def test_ray_train(project, wrapped):
    pytest.importorskip("ray")
    project.write(PRELUDE, DATA, f"""
        import ray, ray.train.torch
        here = os.getcwd()
        def train():
            if not {wrapped}:
                import whyidle
                whyidle.start(out=here + "/run")
            net = ray.train.torch.prepare_model(model)
            optimizer = sgd(net)
            for x in DataLoader(Rows(ray.train.get_context().get_world_rank()), 4):
                net(x).sum().backward()
                optimizer.step()
            ray.train.report({{"done": 1}})
        ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
        ray.train.torch.TorchTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=here),
        ).fit()
    """)  # fmt: skip
    python = f"{RUN} --out run" if wrapped else sys.executable
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    result = project.call(*isolated(f"hostname localhost; {python} train.py"), env=quiet)
    assert result.returncode == 0, result.stderr
    assert_rank_1_is_late(json.loads(project.whyidle("report", "--json", "run").stdout))


@pytest.mark.slow
def test_the_sbatch_example(project):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    here = project.path
    project.write(f"""
        ClusterName=test
        SlurmctldHost=localhost
        SlurmUser=root
        AuthInfo=socket={here}/munge.socket
        StateSaveLocation={here}/state
        SlurmdSpoolDir={here}/spool
        SlurmctldPidFile={here}/slurmctld.pid
        SlurmdPidFile={here}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        CommunicationParameters=NoInAddrAny
        NodeName=localhost CPUs=2
        PartitionName=all Nodes=localhost Default=YES
    """, name="slurm.conf")  # fmt: skip
    shutil.copy(EXAMPLE, here)
    script = f"""
        hostname localhost
        {slurm_start_up(here)}
        sbatch --wait {EXAMPLE.with_suffix(".sbatch")} --steps 12 --slow-rank 1
    """
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    settings = {"SLURM_CONF": f"{here}/slurm.conf", "PATH": path}
    # The daemons end with the namespace's first process.
    command = isolated(script, "--pid", "--fork", "--mount-proc", "--kill-child")
    result = project.call(*command, env=settings)
    assert result.returncode == 0, result.stderr
    assert_rank_1_is_late(project.summary("run-1"))
    assert samplers(here / "run-1") == [False, True]
    assert (here / "slurm-1.out").read_text().count("INPUT STRAGGLER") == 1
