"""The host as the limit. Recorded jobs are given the readings of machines that are not at hand."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from whyidle.analysis.machine.cores import measure_cores
from whyidle.launch.samplers.job_cpu import RunQueues
from whyidle.model.process import Process
from whyidle.model.readings import Series
from whyidle.probe.metadata import procfs

MIB, GIB = 1 << 20, 1 << 30

CROWDED = """
    class Model(Net):
        def forward(self, x):
            wait_for_a_core({queue_ms})
            return super().forward(x)
    net = Model(30)
    for x in batches(40, collate_fn=lambda rows: block({input_ms}) or torch.stack(rows)):
        learn(net, net(x))
"""


def on_a_machine(job, host, **limits):
    (process,) = job.run.processes
    times_s = process.usage.unix_s
    limits = {"allowed_cores": 16, "machine_cores": 16, "quota_cores": np.nan, **limits}

    def steady(readings):
        return {name: np.full(len(times_s), float(value)) for name, value in readings.items()}

    process.usage = Series(times_s, {**process.usage.columns, **steady(limits)})
    job.run.host = Series(times_s, steady(host))
    return job


@pytest.mark.parametrize(
    ("running", "waiting", "limits", "said"),
    [
        (2, 2, {"allowed_cores": 2}, "CPU_CONTENTION affinity"),
        (1.5, 2, {"quota_cores": 1.5}, "CPU_CONTENTION quota"),
        (16, 30, {"threads": 64}, "CPU_CONTENTION threads"),
        (4, 30, {"threads": 16, "quota_cores": 4}, "CPU_CONTENTION threads"),
        (16, 8, {}, "CPU_CONTENTION workers"),
        (0.5, 0.5, {}, "COMPUTE_BOUND"),  # A neighbour's load, which the job cannot cure.
    ],
)
def test_contention(virtual, running, waiting, limits, said):
    job = virtual(CROWDED.format(queue_ms=30, input_ms=0))
    on_a_machine(job, {"job_cores": running, "job_waiting_cores": waiting}, **limits)
    assert job.said == [said]
    if said.endswith(("affinity", "quota")):
        assert job.verdict["speedup"] == pytest.approx(2, rel=0.02)
        assert job.report["host"]["usable_cores"] == running


def test_pinning_that_costs_nothing(virtual):
    job = virtual(CROWDED.format(queue_ms=0, input_ms=0))
    on_a_machine(job, {"job_cores": 1, "job_waiting_cores": 1}, allowed_cores=1)
    assert job.said == ["COMPUTE_BOUND"]


def test_too_many_workers(real):
    job = real("""
        for x in DataLoader(torch.ones(40, 8), num_workers=5):  # blame
            model(x)
            time.sleep(0.02)
    """)
    host = {"job_cores": 2, "job_waiting_cores": 4}
    on_a_machine(job, host, allowed_cores=2, machine_cores=2)
    (found,) = [found for found in job.report["findings"] if found["cause"] == "workers"]
    assert found["fix"].startswith(f"DataLoader(num_workers=1) at {job.line()}")


def test_fewer_workers_are_not_sold_as_a_cure_for_their_work(virtual):
    job = virtual("""
        import support.virtual_workers
        def gather(rows):
            spend(40)
            wait_for_a_core(60)
            return torch.stack(rows)
        for x in batches(25, num_workers=5, collate_fn=gather):
            model(x)
    """)
    on_a_machine(job, {"job_cores": 2, "job_waiting_cores": 4}, allowed_cores=2, machine_cores=2)
    (found,) = [found for found in job.report["findings"] if found["cause"] == "workers"]
    assert found["fix"].startswith("Do less work per sample")


def test_workers_that_sleep_are_not_blamed_for_a_neighbours_load(virtual):
    job = virtual("""
        import support.virtual_workers
        def gather(rows):
            block(100)
            return torch.stack(rows)
        for x in batches(40, num_workers=5, collate_fn=gather):
            model(x)
    """)
    for running, is_blamed in ((0.8, False), (2, True)):
        host = {"job_cores": running, "job_waiting_cores": 3}
        on_a_machine(job, host, allowed_cores=2, machine_cores=2)
        assert ("CPU_CONTENTION workers" in job.said) == is_blamed


@pytest.mark.parametrize(
    ("input_ms", "host", "said"),
    [
        (0, {"swap_in_bytes_per_s": 20 * MIB}, ["HOST_PRESSURE swap"]),
        (30, {"io_wait_pct": 40}, ["INPUT_BOUND collate", "HOST_PRESSURE io_wait"]),
        (0, {"io_wait_pct": 40}, ["COMPUTE_BOUND"]),
        (0, {"ram_used_bytes": 63 * GIB, "ram_total_bytes": 64 * GIB}, ["MEMORY_PRESSURE host"]),
        (0, {"shm_used_bytes": 60 * MIB, "shm_total_bytes": 64 * MIB}, ["COMPUTE_BOUND"]),
    ],
)
def test_pressure(virtual, input_ms, host, said):
    job = virtual(CROWDED.format(queue_ms=0, input_ms=input_ms))
    assert on_a_machine(job, host).said == said


def test_a_small_dev_shm_explains_a_job_that_died_before_its_first_step(virtual):
    job = virtual("next(iter(batches(1)))")
    (process,) = job.run.processes
    process.loaders = {key: replace(its, workers=4) for key, its in process.loaders.items()}
    shm = {"shm_used_bytes": np.zeros(1), "shm_total_bytes": np.full(1, 64 * MIB)}
    job.run.host, job.run.status = Series(np.zeros(1), shm), "failed"
    assert job.said == ["HOST_PRESSURE shm", "INCOMPLETE_DATA"]
    job.run.status = "complete"
    assert job.said == ["INCOMPLETE_DATA"]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job\n",
            {
                "pod/cpu.max": "150000 100000",
                "pod/job/cpu.max": "max 100000",
                "pod/job/memory.max": "4096",
                "pod/job/memory.stat": "anon 1024\nfile 2048\n",
            },
        ),
        (
            "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc\n",  # Mounted at its own group.
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
                "memory/memory.stat": "cache 2048\ntotal_rss 1024\n",
            },
        ),
    ],
)
def test_cgroups_of_either_version(project, membership, files):
    for name, text in {**files, "membership": membership}.items():
        project.write(text, name=name)
    group = procfs.Cgroup(str(project.path), str(project.path / "membership"))
    assert (group.quota_cores, group.memory_bytes()) == (1.5, (1024, 4096))


def test_threads_that_share_a_core_are_seen_to_wait():
    core = min(os.sched_getaffinity(0))
    source = f"import os, sys\nos.sched_setaffinity(0, [{core}])\nprint(flush=True)\nwhile 1: pass"
    spinners = [
        subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) for _ in "abc"
    ]
    try:
        queues, pids, readings = RunQueues(), [spinner.pid for spinner in spinners], []
        for spinner in spinners:
            spinner.stdout.readline()
        while len(readings) < 5:
            readings += queues.read(pids).values()
            time.sleep(0.05)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()
    assert np.mean(readings) > 1  # Two of the three, at any time.


@pytest.mark.parametrize(("window", "running"), [((0.3, 1.1), 2), ((0.5, 1.1), None)])
def test_a_short_steady_state_goes_by_the_readings_that_lie_inside_it(window, running):
    columns = {"period_s": [0.4] * 3, "usable_cores": [4] * 3, "job_cores": [1, 2, 3]}
    host = Series(np.array([0.4, 0.8, 1.2]), {k: np.array(v, float) for k, v in columns.items()})
    assert measure_cores(Process(1, "a", 0, 0), 1, host, window).job_running == running
