"""`whyidle run --steps` and `--duration` end a job as Ctrl+C would, and count that a success."""

import signal
import sys

import pytest
from support.jobs import PRELUDE, WHYIDLE, has_ended, kinds

from whyidle.cli import main
from whyidle.journal import marks
from whyidle.launch.limit import Limit
from whyidle.probe.live_steps import LiveSteps

FOREVER = """
    optimizer = sgd()
    def train():
        while True:
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
            time.sleep(0.002)
"""
# The launcher, with grace periods that a test can afford.
IMPATIENT = """
import sys
from whyidle.cli import main
from whyidle.launch import limit, limit_watcher as watcher
watcher.STEPPING_S = watcher.ONE_STEPS_SIGNS_S = watcher.HELPERS_S = watcher.NO_STEP_NOTICE_S = 0
watcher.AFTER_SIGTERM_S = limit.MIN_FIRST_STEP_S = 0.2
sys.exit(main(sys.argv[1:]))
"""


def ends_cleanly(project, *words, **options):
    summary = project.record(*words, **options)
    assert summary["status"] == "complete"
    assert summary["job"]["error"] is None
    assert not {"HANG", "RANK_DIED"} & set(kinds(summary))
    assert "Traceback" not in project.result.stderr, project.result.stderr
    return summary


def run_impatiently(project, *words):
    result = project.call(sys.executable, "-c", IMPATIENT, "run", "--out", "run", *words)
    assert result.returncode == 0, result.stderr
    assert project.summary()["status"] == "complete"
    return result


def test_steps_are_updates_whatever_comes_before_and_the_job_may_save(project):
    project.write(
        PRELUDE,
        """
        with torch.no_grad():
            for batch in batches(20):
                model(batch)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        try:
            for index, batch in enumerate(batches(10_000, num_workers=2)):
                if index == 0:
                    print(*(child.pid for child in multiprocessing.active_children()))
                model(batch).sum().backward()
                if index % 8 == 7:
                    optimizer.step()
        except KeyboardInterrupt:
            time.sleep(0.2)
            torch.save(model.state_dict(), "saved.pt")
            sys.exit(1)
        """,
    )
    summary = ends_cleanly(project, "--steps", "5", "train.py")
    assert summary["steps"]["count"] == 6
    assert (project.path / "saved.pt").exists()
    assert all(has_ended(int(pid)) for pid in project.result.stdout.split())
    assert "rest_of_job" in [gap["id"] for gap in summary["not_measured"]]


def test_inference_counts_batches(project):
    project.write(PRELUDE, "for batch in batches(10_000):\n    model(model(batch))")
    assert 10 <= ends_cleanly(project, "--steps=10", "train.py")["steps"]["count"] <= 11


def test_all_ranks_end_and_none_is_blamed(project):
    project.write(
        PRELUDE,
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        os.write(1, f"{os.getpid()} ".encode())
        """,
        FOREVER,
        "train()",
    )
    summary = ends_cleanly(project, "--steps", "8", "--nproc-per-node", "2", "train.py")
    assert [8 <= rank["steps"]["count"] <= 9 for rank in summary["ranks"]] == [True, True]
    assert all(has_ended(int(pid)) for pid in project.result.stdout.split())


def test_duration_counts_from_the_first_step(project):
    project.write(PRELUDE, FOREVER, "time.sleep(0.5)\ntrain()")
    assert ends_cleanly(project, "--duration", "0.2s", "train.py")["steps"]["count"] > 0


def test_a_job_that_ends_first_keeps_its_status(project):
    project.write(PRELUDE, "sys.exit(3)")
    words = ("run", "--out", "run", "--steps", "5", "--duration", "1h", "train.py")
    assert project.whyidle(*words).returncode == 3
    assert project.summary()["status"] == "failed"


def test_a_job_that_failed_keeps_its_status_though_a_thread_outlasts_the_limit(project):
    source = """
        import threading
        def outlast():
            threading.main_thread().join()
            open("run/recordings/limit-reached", "w").close()
            time.sleep(100)
        threading.Thread(target=outlast).start()
        sys.exit(3)
    """
    project.write(PRELUDE, source)
    result = project.whyidle("run", "--out", "run", "--steps", "5", "train.py")
    assert result.returncode == 3
    assert "ending the job" in result.stderr


def test_a_job_that_goes_on_is_terminated_and_then_killed(project):
    project.write(
        """
        import pathlib, signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:  # As the probe does, without the seconds that importing torch takes.
            pathlib.Path("run/recordings/limit-stepped").touch()
            time.sleep(0.02)
        """
    )
    errors = run_impatiently(project, "--duration", "0.1s", "train.py").stderr
    assert "goes on taking steps" in errors
    assert "SIGKILL" in errors


def test_a_script_with_no_step_ends_whole_and_leaves_nothing(project):
    script = "sleep 100 & echo $!; sleep 100; echo went on"
    result = run_impatiently(project, "--duration", "0.05", "--", "sh", "-c", script)
    assert "with no step" in result.stderr
    assert has_ended(int(result.stdout))


def test_steps_alone_says_once_that_it_cannot_end_a_job_without_torch(project):
    waiting = "for _ in $(seq 600); do grep -q 'no step was' errors && break; sleep 0.1; done"
    job = ("sh", "-c", f"{waiting}; sleep 0.2; exit 3")
    launcher = (sys.executable, "-c", IMPATIENT, "run", "--steps", "5", "--")
    result = project.call("sh", "-c", 'exec "$@" 2>errors', "sh", *launcher, *job)
    assert result.returncode == 3
    assert (project.path / "errors").read_text().count("--steps waits for steps of PyTorch") == 1


def test_an_ignored_sigint_is_not_passed_on_to_the_job(project):
    check = "import signal; print(signal.getsignal(2) is signal.default_int_handler)"
    result = project.call(
        *WHYIDLE,
        *("run", "--steps", "5", "--", sys.executable, "-c", check),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )
    assert result.stdout == "True\n"


@pytest.mark.parametrize("option", ["--steps=0", "--steps=1.5", "--duration=0s", "--duration=2d"])
def test_a_bad_value_is_refused(option, capsys):
    assert main(["run", option, "--", "true"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "is not a" in line


def test_the_first_step_is_awaited_for_long_but_not_for_ever():
    timeouts_s = [Limit(None, time_s).first_step_timeout_s for time_s in (1, 30, 120, 3600)]
    assert timeouts_s == [30, 300, 600, 3600]


def counted(*turn):
    steps = LiveSteps()
    for subject, flags, key in turn * 10:
        steps.add(subject, flags, key)
    return steps.trained or steps.without_optimizer


def test_each_shape_of_loop_counts_one_step_a_turn():
    fetch = (marks.INPUT, marks.END, 1)
    first, second = ((marks.FORWARD, marks.END | marks.WEIGHTS, key) for key in (2, 3))
    backward = (marks.BACKWARD, marks.END | marks.GRAD, 0)
    critic, generator = ((marks.OPTIMIZER, marks.END, key) for key in (4, 5))
    begin, end = ((marks.INSTANT, 0, moment) for moment in (marks.GENERATING, marks.GENERATED))
    assert counted(first, second, second, second) == 10
    assert counted(begin, first, first, first, end) == 10
    assert counted(first, backward, backward) == 10
    assert counted(first, backward, critic, second, backward, generator) == 10
    assert counted(fetch, critic, critic, critic, generator) == 10
    assert counted(critic, critic, (marks.STEP, 0, 0), (marks.STEP, marks.END, 0)) == 10


def test_a_job_that_hung_before_its_time_was_up_is_a_hang(project):
    project.write(
        PRELUDE,
        """
        def collate(rows):
            if step == 5:
                time.sleep(600)  # stuck
            return torch.stack(rows)
        optimizer, step = sgd(), 0
        for step, x in enumerate(batches(20, collate_fn=collate)):
            model(x).sum().backward()
            optimizer.step()
        """,
    )
    summary = project.record("--hang-after", "1", "--duration", "4s", "train.py")
    lines = (project.path / "train.py").read_text().splitlines()
    stuck = next(number for number, line in enumerate(lines, 1) if line.endswith("# stuck"))
    assert summary["status"] == "complete"
    assert (summary["verdict"]["kind"], summary["verdict"]["where"]) == (
        "HANG",
        f"train.py:{stuck}",
    )
