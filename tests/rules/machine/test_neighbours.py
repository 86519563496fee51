"""Other jobs take the cores. Recorded jobs are given the readings of shared machines."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from test_host import on_a_machine

from whyidle.launch.samplers.busy_cores import read_busy_time
from whyidle.launch.samplers.job_cpu import JobCpu
from whyidle.readers.run.folder import read_run

NEIGHBOURS = "CPU_CONTENTION neighbours"

CROWDED = """
    class Model(Net):
        def forward(self, x):
            wait_for_a_core({queue_ms})
            block({stolen_ms})
            return super().forward(x)
    net, x = Model({model_ms}, "{device}"), torch.ones(4, 8).to("{device}")
    for _ in range(30):
        learn(net, net(x))
        spend({fault_ms}), wait_for_a_core({fault_ms})
"""


def crowded(virtual, queue_ms=30, model_ms=30, device="cpu", fault_ms=0, stolen_ms=0):
    header = ""
    if device != "cpu":
        header = "simulator"
    times = {"queue_ms": queue_ms, "model_ms": model_ms, "fault_ms": fault_ms}
    return virtual(header, CROWDED.format(device=device, stolen_ms=stolen_ms, **times))


def shared(job, running=0.5, waiting=0.5, busy=16, stolen=0, **limits):
    limits.setdefault("threads", 1)
    host = {"job_cores": running, "job_waiting_cores": waiting}
    return on_a_machine(job, {**host, "busy_cores": busy, "stolen_cores": stolen}, **limits)


def test_who_is_blamed_for_the_same_wait(virtual):
    job = crowded(virtual)
    assert shared(job).said == [NEIGHBOURS]
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.02)
    assert "others take 15.5" in job.verdict["evidence"]
    pool = shared(job, running=1, waiting=1, threads=2).verdict
    assert pool["speedup"] == pytest.approx(4, rel=0.02)  # Both threads must have a core.
    assert shared(job, busy=1, allowed_cores=1).said == [NEIGHBOURS]

    assert shared(job, running=15.5, waiting=15).said == ["CPU_CONTENTION workers"]
    assert shared(job, running=2, waiting=2, quota_cores=2).said == ["CPU_CONTENTION quota"]
    assert shared(job, running=2, waiting=2, busy=2, allowed_cores=2).said == [
        "CPU_CONTENTION affinity"
    ]
    assert shared(job, busy=6).said == ["COMPUTE_BOUND"]  # There were cores to spare.


def test_a_full_machine_that_costs_nothing(virtual):
    assert shared(crowded(virtual, queue_ms=1), running=1, waiting=0).said == ["COMPUTE_BOUND"]


def test_on_a_device_only_idle_time_counts(virtual):
    assert shared(crowded(virtual, model_ms=90, device="sim")).said == ["COMPUTE_BOUND"]
    assert shared(crowded(virtual, model_ms=3, device="sim")).said == [NEIGHBOURS]


def test_a_hypervisor_takes_the_core(virtual):
    job = shared(crowded(virtual, queue_ms=0, stolen_ms=30), 0.5, 0, 1, 0.5, allowed_cores=2)
    assert job.said == [NEIGHBOURS]
    assert job.verdict["speedup"] == pytest.approx(2, rel=0.02)
    assert "dedicated" in job.verdict["fix"]


@pytest.mark.parametrize(("fault_ms", "leads"), [(12, False), (60, True)])
def test_a_fault_keeps_its_time_and_the_larger_gain_leads(virtual, fault_ms, leads):
    job = shared(crowded(virtual, fault_ms=fault_ms))
    assert sorted(job.said) == [NEIGHBOURS, "RESIDUAL_HEAVY user_code"]
    assert (job.said[1] == NEIGHBOURS) == leads
    (fault,) = [found for found in job.report["findings"] if found["cause"] == "user_code"]
    assert fault["lost_ms_per_step"] == pytest.approx(2 * fault_ms, rel=0.05)


def test_workers_that_would_keep_up_on_free_cores(real):
    job = real("""
        def gather(rows):
            time.sleep(0.04)
            return torch.stack(rows)
        for x in batches(25, num_workers=1, collate_fn=gather):
            model(x)
    """)
    assert shared(job, busy=1).said[0].startswith("INPUT_BOUND")
    (process,) = job.run.processes
    for workers in process.workers.values():
        fetches = workers[0].fetches
        queued = replace(fetches, collate_queue_us=fetches.collate_wall_us * 3 // 4)
        workers[0] = replace(workers[0], fetches=queued)
    assert NEIGHBOURS in shared(job, running=0.3, waiting=0.8).said
    assert NEIGHBOURS not in shared(job, running=15.5, waiting=0.8).said


def test_a_child_counts_as_the_jobs_before_the_next_scan(tmp_path, monkeypatch):
    monkeypatch.setattr("whyidle.launch.samplers.job_cpu.MAX_CPU_SHARE", 1e-9)
    job = JobCpu(os.getpid(), tmp_path / "no ranks")
    job.read()
    with subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE) as child:
        job.read()
        child.communicate(b"\n")
    assert child.pid in [process.pid for process in job._processes]


def test_only_the_jobs_cores_are_read(project, monkeypatch):
    monkeypatch.setenv("SHOW_NEIGHBOURS", "1")
    rows = ["cpu  9 9 9 9 9 9 9 9 9 9", "cpu1 1 2 3 50 60 4 5 6 7 8", "cpu12 9 9 9 9 9 9 9 9 9 9"]
    times = read_busy_time({0, 1}, project.write(*rows, name="stat"))
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    assert times == pytest.approx({"busy_s": 21 * tick_s, "stolen_s": 6 * tick_s})


def test_the_launcher_records_them_only_for_tests_that_ask(project):
    project.train("time.sleep(0.8)", env={"SHOW_NEIGHBOURS": "1"})
    assert "busy_cores" in read_run(project.path / "run").host.columns
    project.whyidle("run", "--out", "hidden", "train.py")
    assert "busy_cores" not in read_run(project.path / "hidden").host.columns


def test_whyidle_s_own_helpers_are_no_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("whyidle.launch.samplers.job_cpu.read_busy_time", lambda _: {"busy_s": 1e6})
    monkeypatch.setattr("time.process_time", lambda: 0)
    working = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["cat"], **pipes) as attached_to:
        job = JobCpu(attached_to.pid, tmp_path / "no ranks")
        job.read()
        before_s = job.read()[1]["busy_s"]
        with subprocess.Popen([sys.executable, "-Sc", working], **pipes) as helper:
            helper.stdout.readline()
            job.read()
            helper.communicate(b"\n")
        assert before_s - job.read()[1]["busy_s"] >= 0.25
