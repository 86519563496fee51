"""`whyidle attach` blames a line only for as long as the GPU is seen to idle."""

import os
import subprocess

import pytest
from support.bare_jobs import attach, running, said, warnings_in
from support.jobs import PRELUDE

SLOW_READS = """
    class Files(Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(0.03)  # read
            return torch.ones(8)

    model.to(DEVICE)
    optimizer = sgd()
    for step, x in enumerate(DataLoader(Files())):
        x = x.to(DEVICE)
        kernels()
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        if step == 3:
            open("ready", "w").close()
"""
ON_THE_CPU = """
    DEVICE = "cpu"
    model[0].register_forward_hook(lambda *_: select.select([], [], [], 0.02)[0] or None)
    model[0].weight.register_hook(lambda _: time.sleep(0.01))
    def kernels(): pass
"""
ON_A_GPU = """
    DEVICE = "cuda"
    def kernels():
        torch.cuda._sleep(int(sys.argv[1]) * 1_500_000)  # About that many milliseconds.
"""
IMPORTS = "import select, sys, time"


@pytest.mark.slow
def test_a_line_is_blamed_only_while_the_gpu_is_seen_to_idle(project, nvml):
    project.write(PRELUDE, IMPORTS, ON_THE_CPU, SLOW_READS)
    with running(project, "train.py") as job:
        card = {**nvml, "NVML_PID": str(job.pid)}
        idle = attach(project, job.pid, env={**card, "NVML_UTIL": "20,99"})
        partly = attach(project, job.pid, env={**card, "NVML_UTIL": "80,0"})
        busy = attach(project, job.pid, env={**card, "NVML_UTIL": "99,0"})
        unknown = attach(project, job.pid, env={**card, "NVML_FAULT": "unsupported"})
        found = project.whyidle("attach", "--duration", "1s", env=card)
    assert said(idle) == ("INPUT_BOUND", "storage", project.line_of("# read"))
    assert [(gpu["index"], gpu["used_by_job"]) for gpu in idle["gpus"]] == [(0, True)]
    assert partly["verdict"]["speedup"] <= 1 / 0.8 + 1e-6
    assert said(busy) == ("COMPUTE_BOUND", None, None) and not warnings_in(busy)
    assert said(unknown) == ("INCOMPLETE_DATA", None, None) and not warnings_in(unknown)
    assert found.returncode == 0 and f"(pid {job.pid})" in found.stderr


@pytest.mark.slow
def test_several_jobs_are_listed_and_none_is_chosen(project, nvml):
    project.write(PRELUDE, IMPORTS, ON_THE_CPU, SLOW_READS)
    with (
        running(project, "train.py", "--token", "hunter2") as one,
        running(project, "train.py") as other,
    ):
        env = {**nvml, "NVML_PID": f"{one.pid},{other.pid}"}
        result = project.whyidle("attach", env=env, stdin=subprocess.DEVNULL)
    *listed, message = result.stderr.splitlines()
    assert result.returncode == 2 and "2 jobs" in message and "hunter2" not in result.stderr
    assert [int(line.split()[0]) for line in listed] == [one.pid, other.pid]


@pytest.mark.slow
def test_watch_points_to_attach_where_a_program_leaves_its_gpu_idle(project, nvml):
    words = "watch", "--duration", "2", "--interval", "0.5"
    env = {**nvml, "NVML_PID": str(os.getpid())}
    idle = project.whyidle(*words, env={**env, "NVML_UTIL": "20,20"})
    busy = project.whyidle(*words, env={**env, "NVML_UTIL": "99,20"})
    assert f"whyidle attach {os.getpid()}" in idle.stdout + idle.stderr
    assert "whyidle attach" not in busy.stdout + busy.stderr


@pytest.mark.gpu
def test_a_real_gpu_hides_a_slow_read_or_waits_for_it(project):
    project.write(PRELUDE, IMPORTS, ON_A_GPU, SLOW_READS)
    with running(project, "train.py", "3") as job:
        waiting = attach(project, job.pid)
    with running(project, "train.py", "100") as job:
        hidden = attach(project, job.pid, duration="6s")
    assert said(waiting) == ("INPUT_BOUND", "storage", project.line_of("# read"))
    assert waiting["gpus"][0]["used_by_job"] is not False
    assert "INPUT_BOUND" not in warnings_in(hidden) and "RESIDUAL_HEAVY" not in warnings_in(hidden)
