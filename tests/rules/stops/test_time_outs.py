"""Time-outs of real ranks on the simulator's NCCL, as told while they last and in the report."""

import pytest
from support.jobs import PRELUDE, need_the_simulator

on_request = pytest.mark.slow

JOB = """
    from support.nccl_ranks import *
    simulator.stream.depth = 4
    network.timeout_s = 8
    {setting}

    def read_shard():
        time.sleep(600)  # loader

    def save_checkpoint():
        time.sleep(600)  # saving

    def fail(rank):
        {fault}

    def by_hand(loss):
        loss.backward()
        dist.all_reduce(loss.detach())  # by_hand

    def by_work(loss):
        work = dist.all_reduce(loss.detach(), async_op=True)  # by_work
        loss.backward()
        work.wait()

    def on_a_side_stream(loss):
        with torch.sim.stream(side):
            dist.all_reduce(loss.detach())
        torch.sim.current_stream().wait_stream(side)
        loss.backward()

    def train(rank):
        net = {wrap}(Net(forward_s=0.01))
        optimizer = sgd(net)
        for step, x in enumerate(batches(100)):
            if step == 8:
                dist.barrier()
                fail(rank)
            loss = net(x).sum()
            {exchange}(loss)  # DDP
            optimizer.step()
            {readback}

    side = torch.sim.Stream()
    on_ranks({count}, train)
"""
FAULTS = {
    "network": "network.is_down = True",
    "loader": "rank == 1 and read_shard()",
    "saving": "rank == 1 and save_checkpoint()",
    "stray": "rank == 1 and dist.broadcast(torch.ones(1, device=DEVICE), 0)  # stray",
}
USUAL = {"wrap": "DDP", "exchange": "torch.Tensor.backward", "readback": "loss.item()"}
WAYS = {
    "DDP": {},
    "by_hand": {"wrap": "", "exchange": "by_hand"},
    "by_work": {"wrap": "", "exchange": "by_work"},
    "side_stream": {"wrap": "", "exchange": "on_a_side_stream"},
    "FSDP2": {"wrap": "sharded"},
    "rank_0_logs": {"readback": "rank or loss.item()"},
    "synchronize": {"readback": "torch.sim.synchronize()"},
    "no_readback": {"readback": "pass"},
    "teardown": {"setting": "network.teardown_s = 3"},
    "blocking_wait": {"setting": "network.blocking_wait = True"},
}


def run(project, fault, way, count=3):
    """Return what was said while the job ran, and the verdict."""
    need_the_simulator()
    options = {"setting": "", **USUAL, **WAYS[way]}
    project.write(PRELUDE, JOB.format(fault=FAULTS[fault], count=count, **options))
    said = project.whyidle("run", "--out", "run", "--hang-after", "1", "train.py").stderr
    assert "stopped measuring" not in said
    alerts = said.partition("Traceback")[0].split("the job is stuck.")[1:]
    return [" ".join(alert.split()) for alert in alerts], project.summary()["verdict"]


def blamed(verdict):
    return verdict["kind"], verdict["cause"], verdict["rank"]


def test_the_rank_that_never_arrived(project):
    _, verdict = run(project, "saving", "no_readback", count=2)
    assert blamed(verdict) == ("HANG", None, 1)
    assert verdict["where"] == project.line_of("# saving")
    assert "Rank 0 waited for it in DDP's gradient all-reduce" in verdict["evidence"]


@on_request
@pytest.mark.parametrize("way", WAYS)
def test_a_rank_that_is_stuck_in_its_own_code(project, way):
    alerts, verdict = run(project, "loader", way)
    line = project.line_of("# loader")
    assert (*blamed(verdict), verdict["where"]) == ("HANG", None, 1, line)
    assert alerts and "HANG on rank 1" in alerts[0] and line in alerts[0]


@on_request
@pytest.mark.parametrize("way", WAYS)
def test_a_network_that_fails(project, way):
    alerts, verdict = run(project, "network", way)
    cause = "network"
    if way == "side_stream":  # A stuck kernel would look the same.
        cause = None
    assert blamed(verdict) == ("HANG", cause, None)
    if way in ("DDP", "by_hand", "by_work"):
        assert verdict["where"] == project.line_of(f"# {way}")
    assert not [alert for alert in alerts if "HANG on rank" in alert]


@on_request
@pytest.mark.parametrize("way", ["DDP", "FSDP2", "no_readback"])
def test_a_collective_that_one_rank_adds(project, way):
    _, verdict = run(project, "stray", way)
    assert blamed(verdict) == ("HANG", "mismatch", 1)
    assert verdict["where"] == project.line_of("# stray")


@on_request
def test_a_long_queue_is_no_hang(project):
    need_the_simulator()
    project.write(PRELUDE, """
        from support.nccl_ranks import *
        def train(rank):
            net = DDP(Net(forward_s=0.5))
            optimizer = sgd(net)
            for x in batches(30):
                loss = learn(optimizer, net(x))
            loss.item()
        on_ranks(2, train)
    """)  # fmt: skip
    project.record("--hang-after", "2", "train.py")
    assert "HANG" not in project.result.stderr


@on_request
def test_the_device_is_not_asked_during_a_capture(real):
    job = real("""
        from support.ranks import *
        from support import simulator
        from whyidle.probe.hooks import graphs
        graphs.watch(simulator.Graph)
        def train(rank):
            optimizer = sgd(model.to("sim"))
            x = torch.ones(4, 8).to("sim")
            simulator.stream.launch(600)
            learn(optimizer, model(x))
            graph = simulator.Graph()
            graph.capture_begin()
            simulator.stream.event_threads.clear()
            time.sleep(4)
            assert not simulator.stream.event_threads
            graph.capture_end()
            while not simulator.stream.event_threads:
                time.sleep(0.1)
        on_ranks(2, train)
    """)
    ranks = [process for process in job.run.processes if process.world_size]
    assert [process.notes("device_position")[-1]["is_busy"] for process in ranks] == [True, True]
