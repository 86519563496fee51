"""Hangs and deaths, in real gloo jobs, and in jobs on the simulator's NCCL."""

import json
import os
import re
import signal
import subprocess
from functools import partial

import pytest
from support.jobs import PRELUDE, need_the_simulator, wait_until

from whyidle.units import duration

JOB = """
    def train(rank):
        net = DDP(Net(forward_s=0.01))
        optimizer = sgd(net)
        for step, x in enumerate(batches(20)):
            if step == 8:
                trouble(rank, net)
            learn(optimizer, net(x))
    on_ranks(3, train{options})
"""


@pytest.fixture(params=["ranks", pytest.param("nccl_ranks", marks=pytest.mark.slow)])
def imports(request):
    if request.param == "nccl_ranks":
        need_the_simulator()
    return f"from support.{request.param} import *"


@pytest.fixture
def real(real, imports):
    return partial(real, imports)


@pytest.fixture
def live(project, imports):
    """Starts a job, and gives a function that returns what whyidle has said so far."""
    jobs, log = [], project.path / "log"

    def start(trouble, hang_after_s=2):
        project.write(PRELUDE, imports, trouble, JOB.format(options=""))
        words = "run", "--out", "run", f"--hang-after={hang_after_s}", "train.py"
        with log.open("w") as file:
            jobs.append(project.start(*words, stderr=file, start_new_session=True))
        return jobs[0], lambda: " ".join(log.read_text().split())

    yield start
    for job in jobs:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()


def test_a_hang_is_told_while_it_lasts_and_after_the_job_is_stopped(project, live):
    job, said = live("""
        def trouble(rank, net):
            if rank == 1:
                os.read(os.pipe()[0], 1)  # blame
    """)
    wait_until(lambda: "Fix:" in said())
    line = project.line_of("# blame")
    assert re.search(r"HANG on rank 1: no progress for [\d.]+ s, since step 8\.", said())
    assert f"is at {line} trouble. Ranks 0, 2 wait for it in DDP's gradient all-reduce" in said()
    report = json.loads(project.whyidle("report", "--json", "run").stdout)
    assert (report["status"], report["verdict"]["kind"]) == ("running", "HANG")

    os.killpg(job.pid, signal.SIGTERM)
    job.wait()
    verdict = project.summary()["verdict"]
    assert (verdict["kind"], verdict["rank"], verdict["where"]) == ("HANG", 1, line)
    assert said().count("the job is stuck") == 1
    assert f"no progress for {duration(verdict['saved_s'])}," in verdict["headline"]
    history = json.loads(project.whyidle("history", "--json", "run").stdout)
    assert history["lost_hours"] == pytest.approx(3 * verdict["saved_s"] / 3600)


def test_a_collective_that_only_one_rank_calls(project, live):
    _, said = live("""
        def trouble(rank, net):
            if rank == 2:
                dist.recv(torch.ones(1, device=DEVICE), 0)  # blame
    """)
    wait_until(lambda: "Fix:" in said())
    assert "HANG on rank 2" in said()
    assert f"{project.line_of('# blame')}, a call that the others have not made" in said()


def test_a_stopped_rank_is_named_and_so_is_its_return(project, live):
    job, said = live("""
        def trouble(rank, net):
            if rank == 0:
                time.sleep(0.5)
                os.kill(os.getpid(), __import__("signal").SIGSTOP)
            def linger(barrier=dist.barrier):
                while not os.path.exists("go"):
                    time.sleep(0.05)
                barrier()
            dist.barrier = linger
    """, hang_after_s=4)  # fmt: skip
    wait_until(lambda: "Fix:" in said())
    assert "HANG on rank 0" in said() and "has gone silent" in said()
    os.killpg(job.pid, signal.SIGCONT)
    wait_until(lambda: "the job is moving again" in said())
    project.write("", name="go")
    assert job.wait() == 0
    assert "HANG" not in [found["kind"] for found in project.summary()["findings"]]


def test_a_long_checkpoint_and_a_long_validation_are_no_hang(project, live):
    job, said = live("""
        def store(net):
            torch.save(net.state_dict(), "state.pt")
            time.sleep(6)
        def trouble(rank, net):
            if rank == 0:
                store(net)
                with torch.no_grad():
                    for x in batches(400):
                        net.module(x)
            dist.barrier()
    """)
    assert job.wait() == 0
    assert "HANG" not in said()


def fail(real, trouble, options=""):
    job = "\n    ".join(("    try:", *JOB.format(options=options).splitlines()))
    return real(trouble, job + "\n    except Exception: pass")


@pytest.mark.parametrize(
    ("end", "evidence"),
    [
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("{}['label']  # blame", "raised KeyError at"),
        ("os._exit(3)", "exited with status 3"),
    ],
)
def test_the_rank_that_died_is_named(real, end, evidence):
    job = fail(real, f"""
        def trouble(rank, net):
            if rank == 1:
                time.sleep(1)
                {end}
    """)  # fmt: skip
    job.run.status = "failed"
    verdict = job.verdict
    assert (verdict["kind"], verdict["ranks"]) == ("RANK_DIED", [1])
    assert evidence in verdict["evidence"]
    assert verdict["headline"] == "its last step was 8."
    assert verdict["where"] == (job.line() if "raised" in evidence else None)


def test_with_no_supervisor_the_rank_that_vanished_is_named(real):
    job = fail(real, """
        def trouble(rank, net):
            if rank == 1:
                time.sleep(1)
                os.kill(os.getpid(), 9)
            if DEVICE == "sim":  # Gloo sees the connection close.
                network.timeout_s = 8
        def unsupervised(main, nprocs, **_):
            from multiprocessing import get_context
            ranks = [get_context("fork").Process(target=main, args=[r]) for r in range(nprocs)]
            [rank.start() for rank in ranks], [rank.join() for rank in ranks]
        torch.multiprocessing.start_processes = unsupervised
    """)  # fmt: skip
    job.run.status = "failed"
    assert (job.verdict["kind"], job.verdict["ranks"]) == ("RANK_DIED", [1])
    assert "vanished" in job.verdict["evidence"]


def test_a_time_out_blames_the_stuck_rank_and_not_those_that_raised(project):
    project.write(PRELUDE, """
        from support.ranks import *
        from datetime import timedelta
        def trouble(rank, net):
            if rank == 1:
                time.sleep(600)  # blame
        def unsupervised(main, nprocs, **_):
            from multiprocessing import get_context
            ranks = [get_context("fork").Process(target=main, args=[r]) for r in range(nprocs)]
            [rank.start() for rank in ranks]
            ranks[0].join(), ranks[2].join(), time.sleep(1.5), ranks[1].kill()
            sys.exit(1)
        torch.multiprocessing.start_processes = unsupervised
    """, JOB.format(options=", timeout=timedelta(seconds=5)"))  # fmt: skip
    assert project.start("run", "--out", "run", "train.py", stderr=subprocess.DEVNULL).wait() == 1
    verdict = project.summary()["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("HANG", 1)
    assert verdict["where"] == project.line_of("# blame")
