"""`whyidle attach` on real jobs that were started without whyidle."""

import ctypes
import importlib
import json
import os
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
from support.bare_jobs import attach, running, said, warnings_in
from support.jobs import PRELUDE, Project, has_ended, wait_until

from whyidle.attach import processes
from whyidle.attach.find_job import find_job
from whyidle.cli import main

# The model waits in place of working, so that a loaded machine hardly changes the shares.
WAITING_MODEL = """
    import select, time

    def takes(ms):
        select.select([], [], [], ms / 1000)

    model[0].register_forward_hook(lambda *_: takes(20))
    model[0].weight.register_hook(lambda _: takes(20))
    optimizer = sgd()
    optimizer.register_step_pre_hook(lambda *_: takes(10))

    def update(loss):
        loss.backward()
        optimizer.step()
        open("ready", "w").close()
"""
SLOW_WORKER = """
    class Files(Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            time.sleep(0.15)  # read
            return torch.ones(8)

    for x in DataLoader(Files(), num_workers=1):
        update(model(x).sum())
"""
SECRET = "hunter2-kept-by-the-job"


@pytest.fixture(scope="module")
def starved(tmp_path_factory):
    """A job under a shell, whose one worker reads slowly."""
    project = Project(tmp_path_factory.mktemp("attach"))
    project.write(PRELUDE, WAITING_MODEL, SLOW_WORKER)
    script = f"{sys.executable} train.py --token {SECRET}; true"
    with running(project, "sh", "-c", script, env={"CUDA_VISIBLE_DEVICES": SECRET}) as shell:
        yield project, *psutil.Process(shell.pid).children(recursive=True), shell


@pytest.fixture(scope="module")
def recorded(starved):
    project, *_, shell = starved
    return project, attach(project, shell.pid, "--out", "run")


def test_it_names_the_line_inside_a_worker(recorded):
    project, summary = recorded
    assert said(summary) == ("INPUT_BOUND", "storage", project.line_of("# read"))
    assert 50 < summary["attached"]["phases_pct"]["input"] < 80
    assert summary["job"]["name"] == "train.py" and summary["host"]["samples"] > 3
    assert summary["steps"]["time_ms"]["mean"] in (None, pytest.approx(155, rel=0.15))


def test_it_leaves_an_ordinary_run_folder_with_no_secret(recorded, capsys, monkeypatch):
    project, summary = recorded
    monkeypatch.chdir(project.path)
    assert summary == project.summary()
    assert main(["report", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary
    assert "INPUT-BOUND" in (project.path / "run/report.html").read_text()
    for target in ("perfetto", "prometheus", "bundle"):
        assert main(["export", "run", "--to", target]) == 0
    with zipfile.ZipFile("run/bundle.zip") as bundle:
        assert not any(b"train.py" in bundle.read(name) for name in bundle.namelist())
    files = [file for file in project.path.glob("run/**/*") if file.is_file()]
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


def test_ranks_past_the_limit_are_listed_as_not_measured(starved, monkeypatch, capsys):
    project, trainer, *_ = starved
    members = find_job(trainer.pid).members
    monkeypatch.setattr("whyidle.attach.find_job.MAX_RANKS", 1)
    monkeypatch.setattr("whyidle.attach.find_job._sort_out", lambda _: members * 3)
    folder = str(project.path / "limited")
    assert main(["attach", str(trainer.pid), "--duration", "1s", "--json", "--out", folder]) == 0
    gaps = json.loads(capsys.readouterr().out)["not_measured"]
    assert ("missing_ranks", "2 more ranks") in [(gap["id"], gap["what"]) for gap in gaps]


def test_a_workers_id_leads_to_its_trainer(starved):
    _, trainer, worker, _ = starved
    (member,) = find_job(worker.pid).members
    assert (member.process, member.workers) == (trainer, [worker])


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 15))],
)
def test_a_signal_leaves_the_job_running_and_no_sampler(starved, number, capsys):
    project, trainer, worker, _ = starved
    out = f"stopped-{number}"
    words = "attach", trainer.pid, "--duration", "1h", "--out", out
    with project.start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as whyidle:

        def both_samplers():
            assert trainer.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            children = psutil.Process(whyidle.pid).children()
            found = [each for each in children if "record" in processes.command_of(each.pid)]
            return len(found) == 2 and found

        samplers = wait_until(both_samplers)
        if number != signal.SIGKILL:
            wait_until(lambda: samplers[0].cpu_times().user + samplers[0].cpu_times().system > 0.03)
        whyidle.send_signal(number)
    wait_until(lambda: all(has_ended(each.pid) for each in samplers))
    (project.path / "ready").unlink()
    wait_until((project.path / "ready").exists)
    assert not has_ended(worker.pid)
    if number != signal.SIGKILL:
        assert whyidle.returncode == 0 and project.summary(out)["attached"]["pid"] == trainer.pid
    else:
        main(["report", str(project.path / out)])
        assert capsys.readouterr().out.startswith("whyidle: attach has saved no samples of train")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["true"], "there is no process"),
        (["sleep", "60"], "(sleep) is not Python"),
        ([sys.executable, "-S", "-c", "input()"], "has not imported torch"),
    ],
)
def test_a_wrong_process_gets_one_line_and_no_folder(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        if command == ["true"]:
            process.wait()
        assert main(["attach", str(process.pid)]) == 2
        process.kill()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give rights up")
@pytest.mark.parametrize(
    ("user", "scope", "message"),
    [(65534, "0", "it belongs to root"), (0, "0", "lacks CAP_SYS_PTRACE"), (65534, "3", "is 3")],
)
def test_no_right_to_trace_gets_one_line(starved, user, scope, message, tmp_path, capfd):
    importlib.import_module("whyidle.cli.attach")  # Another user may not be able to read it.

    _, trainer, *_ = starved
    child = os.fork()
    if not child:
        try:
            os.chdir(tmp_path)
            processes.YAMA_SCOPE = type("Scope", (), {"read_text": lambda: scope})
            version_and_pid = (ctypes.c_uint32 * 2)(0x20080522, 0)
            os.setuid(user)
            ctypes.CDLL(None).capset(version_and_pid, (ctypes.c_uint32 * 6)())
            os._exit(main(["attach", str(trainer.pid)]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


LOOPS = {
    "healthy": (
        """
        while True:
            for x in batches(50):
                update(model(x).sum())
        """,
        ("COMPUTE_BOUND", None),
    ),
    "logging": (
        """
        def report(loss):
            print(loss, file=open("log", "a"))
            time.sleep(0.05)  # blame

        while True:
            loss = model(torch.ones(4, 8)).sum()
            update(loss)
            report(loss)
        """,
        ("RESIDUAL_HEAVY", "logging"),
    ),
    "validation": (
        """
        while True:
            for x in batches(4):
                update(model(x).sum())
            with torch.no_grad():
                for x in batches(20):
                    model(x)  # blame
        """,
        ("RESIDUAL_HEAVY", "validation"),
    ),
    "a thread that prefetches": (
        """
        import queue, threading
        ready = queue.Queue(2)

        def fill():
            while True:
                takes(120)
                ready.put(torch.ones(4, 8))

        threading.Thread(target=fill, daemon=True).start()
        while True:
            x = ready.get()
            update(model(x).sum())
        """,
        ("INPUT_BOUND", "storage"),
    ),
    "one long checkpoint": (
        """
        class Slow:
            def __reduce__(self):
                time.sleep(2.5)  # blame
                return int, ()

        while True:
            update(model(torch.ones(4, 8)).sum())
            if any(pathlib.Path().glob("whyidle-runs/*/*/tasks-*")) and not os.path.exists("a.pt"):
                torch.save(Slow(), "a.pt")
        """,
        ("INCOMPLETE_DATA", None),
    ),
    "a long validation": (
        """
        update(model(torch.ones(4, 8)).sum())
        while True:
            time.sleep(0.03)
            model(torch.ones(4, 8))
        """,
        ("INCOMPLETE_DATA", None),
    ),
    "asleep": (
        """
        update(model(torch.ones(4, 8)).sum())
        time.sleep(600)  # blame
        """,
        ("INCOMPLETE_DATA", None),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_each_sort_of_loop(project, name):
    loop, expected = LOOPS[name]
    project.write(PRELUDE, "import os, pathlib", WAITING_MODEL, loop)
    with running(project, "train.py") as job:
        summary = attach(project, job.pid, duration="5s")
    assert said(summary)[:2] == expected
    if "# blame" in loop:
        assert summary["verdict"]["where"] == project.line_of("# blame")
    if expected[1] is None:
        assert not warnings_in(summary)


@pytest.mark.slow
def test_inference_with_no_loader_that_ends_while_it_is_sampled(project):
    loop = """
        def draw():
            sum(range(3_000_000))  # blame
            return torch.ones(4, 8)

        open("ready", "w").close()
        model[0].register_forward_hook(lambda *_: select.select([], [], [], 0.01)[0] or None)
        while not any(pathlib.Path().glob("whyidle-runs/*/*/tasks-*")):
            time.sleep(0.01)
        ends_s = time.monotonic() + 4
        while time.monotonic() < ends_s:
            model(draw())
    """
    project.write(PRELUDE, "import pathlib, select, time", loop)
    with running(project, "train.py") as job:
        summary = attach(project, job.pid, duration="5m")
    assert said(summary) == ("INPUT_BOUND", "preprocessing", project.line_of("# blame"))
    assert "job_ended" in [gap["id"] for gap in summary["not_measured"]]


@pytest.mark.slow
def test_long_steps_with_accumulation_are_timed(project):
    loop = """
        model[3].register_forward_hook(lambda *_: takes(230))
        model[3].weight.register_hook(lambda _: takes(230))
        optimizer.register_step_pre_hook(lambda *_: takes(290))
        while True:
            model(torch.ones(4, 8)).sum().backward()
            update(model(torch.ones(4, 8)).sum())
    """
    project.write(PRELUDE, WAITING_MODEL, loop)
    with running(project, "train.py") as job:
        summary = attach(project, job.pid, duration="10s")
    assert summary["steps"]["time_ms"]["mean"] == pytest.approx(1300, rel=0.1)


@pytest.mark.slow
def test_a_worker_that_is_stuck_is_placed(project):
    stuck = SLOW_WORKER.replace("0.15", "0.01 if index < 3 else 600")
    project.write(PRELUDE, WAITING_MODEL, stuck)
    with running(project, "train.py") as job:
        summary = attach(project, job.pid, duration="4s")
    assert said(summary) == ("INCOMPLETE_DATA", None, project.line_of("# read"))


RANKS = """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)

    class Files(Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            if torch.distributed.get_rank() == 1:
                time.sleep(600 if os.path.exists("hang") else 0.1)  # blame
            return torch.ones(8)

    for x in DataLoader(Files()):
        update(model(x).sum())
"""


@pytest.mark.slow
def test_torchruns_straggler_and_then_its_hang(project):
    project.write(PRELUDE, "import os", WAITING_MODEL, RANKS)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    with running(project, *torchrun, "train.py") as job:
        late = attach(project, job.pid)
        (project.path / "hang").touch()
        stuck = attach(project, psutil.Process(job.pid).children()[0].pid, duration="4s")
    line = project.line_of("# blame")
    assert (*said(late), late["verdict"]["rank"]) == ("INPUT_STRAGGLER", "storage", line, 1)
    assert (*said(stuck), stuck["verdict"]["rank"]) == ("HANG", None, line, 1)
    assert [rank["rank"] for rank in stuck["ranks"]] == [0, 1]
