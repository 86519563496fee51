"""Signals reach the job once, it has all the time it needs, and a kill loses next to nothing."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time
from fcntl import ioctl

import psutil
import pytest
from support.jobs import PRELUDE, has_ended, wait_until

import whyidle

# Lingers after the first signal, so that a second one would show.
COUNT_SIGNALS = """
    import os, signal, sys, time
    seen = []
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
        signal.signal(getattr(signal, name), lambda number, _: seen.append(number))
    open("ready", "w").close()
    while not seen:
        time.sleep(0.01)
    time.sleep(1.5)
    open("seen", "w").write(f"{seen} {[os.isatty(fd) for fd in (0, 1, 2)]}")
    sys.exit(7)
"""

ENDLESS = """
    optimizer = sgd()
    with open("log", "w", buffering=1) as log:
        while not os.path.exists("stop"):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()
            print(time.time(), file=log)
            time.sleep(0.01)
"""


def start(project, source, ready="ready", **options):
    project.write(*source)
    options.setdefault("stderr", subprocess.DEVNULL)
    run = project.start("run", "--out", "run", "train.py", start_new_session=True, **options)
    wait_until((project.path / ready).exists)
    return run


def job_of(run):
    return next(p for p in psutil.Process(run.pid).children() if "-I" not in p.cmdline())


def to_every_process(pid, number):
    launcher = psutil.Process(pid)
    for process in (launcher, *launcher.children()):
        process.send_signal(number)


@pytest.mark.parametrize(
    "send", [os.kill, pytest.param(os.killpg, marks=pytest.mark.cold), to_every_process]
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_arrives_once(project, send, number):
    run = start(project, [COUNT_SIGNALS])
    wait_until(lambda: len(psutil.Process(run.pid).children()) == 2)
    send(run.pid, number)
    assert run.wait() == 7
    assert (project.path / "seen").read_text().startswith(f"[{int(number)}] ")
    assert project.summary()["job"]["exit_code"] == 7


def test_a_signal_that_reaches_the_launcher_last_arrives_once(project):
    run = start(project, [COUNT_SIGNALS])
    launcher = psutil.Process(run.pid)
    wait_until(lambda: len(launcher.children()) == 2)
    for process in launcher.children():
        process.send_signal(signal.SIGUSR1)
    launcher.send_signal(signal.SIGWINCH)  # Has the launcher ask what the others received.
    time.sleep(0.4)
    launcher.send_signal(signal.SIGUSR1)
    assert run.wait() == 7
    assert (project.path / "seen").read_text().startswith(f"[{int(signal.SIGUSR1)}] ")


def test_ctrl_c_in_a_terminal_arrives_once(project):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    run = start(
        project, [COUNT_SIGNALS], preexec_fn=lambda: ioctl(0, termios.TIOCSCTTY, 0), **streams
    )
    os.write(keyboard, b"\x03")
    assert run.wait() == 7
    assert (project.path / "seen").read_text() == "[2] [True, True, True]"
    assert b"INCOMPLETE DATA" in os.read(keyboard, 4096)


def test_nohup_still_protects_the_job(project):
    project.write("import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)")
    project.record("train.py", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert project.result.stdout == "True\n"


def logged_steps(project):
    return [float(line) for line in (project.path / "log").read_text().splitlines()]


@pytest.mark.cold
def test_sigkill_loses_at_most_the_last_second(project):
    run = start(project, [PRELUDE, ENDLESS], ready="log")
    wait_until(lambda: len(logged_steps(project)) > 200)
    assert whyidle.load(project.path / "run")["status"] == "running"
    job = job_of(run)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    wait_until(lambda: has_ended(job.pid))

    summary, times = whyidle.load(project.path / "run"), logged_steps(project)
    assert summary["status"] == "killed"
    assert sum(t < times[-1] - 1 for t in times) <= summary["steps"]["count"] <= len(times) + 1


def test_steps_reach_the_disk_while_the_job_is_stuck(project):
    stuck = """
        optimizer = sgd()
        for x in batches(12):
            model(x).sum().backward()
            optimizer.step()
        open("ready", "w").close()
        time.sleep(600)
    """
    run = start(project, [PRELUDE, stuck])
    wait_until(lambda: whyidle.load(project.path / "run")["steps"]["count"] == 12)
    job_of(run).kill()
    assert run.wait() == -signal.SIGKILL
    assert (project.summary()["status"], project.summary()["job"]["signal"]) == (
        "killed",
        "SIGKILL",
    )


# Says which signals reach it. With arguments, it handles only those.
LISTENER = """
    import os, signal, sys, time
    for number in map(int, sys.argv[1:]):
        signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
    print(os.getpid(), flush=True)
    while not os.path.exists("stop"):
        time.sleep(0.02)
"""


@pytest.fixture
def listener(project):
    started = []

    def start_one(*handled):
        project.write(LISTENER)
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        # In a group of its own, as a shell starts it. An orphaned group would ignore SIGTSTP.
        words = "run", "--out", "run", "train.py", *(str(int(number)) for number in handled)
        run = project.start(*words, preexec_fn=os.setpgrp, **streams)
        started.append(run)
        job = psutil.Process(int(run.stdout.readline()))
        wait_until(lambda: any("-I" in p.cmdline() for p in psutil.Process(run.pid).children()))
        return run, job

    yield start_one
    for run in started:
        run.kill()
        run.communicate()


def are_stopped(*processes):
    return [psutil.Process(each.pid).status() == psutil.STATUS_STOPPED for each in processes]


def test_every_signal_that_can_be_handled_reaches_the_job_s_handler_once(project, listener):
    # A pending stop and a pending SIGCONT cancel each other, so that one is sent apart.
    numbers = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT}
    run, _ = listener(*numbers, signal.SIGCONT)
    for batch in (numbers, {signal.SIGCONT}):
        for number in batch:
            run.send_signal(number)
        assert sorted(int(run.stdout.readline()) for _ in batch) == sorted(batch)
    (project.path / "stop").touch()
    assert (run.stdout.read(), run.wait()) == ("", 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGXCPU, signal.SIGABRT])
def test_a_fatal_signal_ends_the_job_and_leaves_nothing(project, listener, number):
    run, _ = listener()
    family = psutil.Process(run.pid).children()
    run.send_signal(number)
    assert run.wait() == -number
    wait_until(lambda: all(has_ended(process.pid) for process in family))
    assert whyidle.load(project.path / "run")["status"] == "killed"


@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGSTOP])
@pytest.mark.parametrize(
    ("stopped", "continued"),
    [("launcher", "launcher"), ("group", "group"), ("group", "launcher"), ("job", "job")],
)
def test_the_job_and_the_launcher_stop_and_go_on_together(
    project, listener, number, stopped, continued
):
    run, job = listener()
    targets = {"launcher": run.pid, "group": -run.pid, "job": job.pid}
    os.kill(targets[stopped], number)
    status = wait_until(lambda: os.waitpid(run.pid, os.WUNTRACED | os.WNOHANG)[1])
    assert os.WSTOPSIG(status) == number
    wait_until(lambda: all(are_stopped(run, job)))
    os.kill(targets[continued], signal.SIGCONT)
    wait_until(lambda: not any(are_stopped(run, job)))
    (project.path / "stop").touch()
    assert run.wait() == 0


def test_sigcont_discards_a_stop_that_has_yet_to_be_passed_on(project, listener):
    run, _ = listener()
    for number, pause_s in ((signal.SIGTSTP, 0.15), (signal.SIGTSTP, 0.12), (signal.SIGCONT, 0.5)):
        run.send_signal(number)
        time.sleep(pause_s)
    (project.path / "stop").touch()
    assert run.wait(timeout=60) == 0


def test_the_job_starts_with_the_signals_that_a_bare_one_does(project):
    def as_a_daemon_would():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])

    command = "grep", "-E", "SigBlk|SigIgn", "/proc/self/status"
    bare = project.call(*command, preexec_fn=as_a_daemon_would)
    assert project.record("--", *command, preexec_fn=as_a_daemon_would)["status"] == "complete"
    assert project.result.stdout == bare.stdout


# A launcher whose report waits for a file, as if it were reading a long run.
SLOW_REPORT = """
    import os, sys, time
    from whyidle.cli import long_report, main, run

    def slow_report(*args, report=run._report):
        time.sleep(2 * long_report.SAME_SIGNAL_S)
        open("reporting", "w").close()
        while not os.path.exists("go on"):
            time.sleep(0.01)
        report(*args)

    run._report = slow_report
    long_report.FINISH_WITHIN_S = float(sys.argv.pop(1))
    long_report.LARGE_RUN_BYTES = 1
    sys.exit(main())
"""


def signal_the_report(project, number, job, finish_within_s=0, inherited=signal.SIG_DFL):
    project.write(SLOW_REPORT, name="launcher.py")
    command = ("launcher.py", str(finish_within_s), "run", "--out", "run", "--", "sh", "-c", job)
    run = subprocess.Popen(
        [sys.executable, *command],
        cwd=project.path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, inherited),
    )
    wait_until((project.path / "reporting").exists)
    run.send_signal(number)
    return run


@pytest.mark.parametrize(
    ("number", "job", "status"),
    [
        (signal.SIGINT, "true", 0),
        (signal.SIGTERM, "exit 7", 7),
        (signal.SIGINT, "kill -USR1 $$", -signal.SIGUSR1),
    ],
)
def test_a_signal_skips_a_long_report_and_keeps_the_exit_status(project, number, job, status):
    run = signal_the_report(project, number, job)
    progress, skipped = run.communicate(timeout=60)[1].splitlines()
    assert run.returncode == status
    assert "the job has ended; reading" in progress
    assert skipped == f"whyidle: no report: stopped by {number.name}; `whyidle report run` gives it"
    assert (whyidle.load(project.path / "run")["status"] == "complete") == (status == 0)


@pytest.mark.parametrize("options", [{"finish_within_s": 60}, {"inherited": signal.SIG_IGN}])
def test_a_signal_that_is_early_or_ignored_leaves_the_report_alone(project, options):
    run = signal_the_report(project, signal.SIGINT, "exit 7", **options)
    time.sleep(0.2)
    (project.path / "go on").touch()
    assert "Saved in run" in run.communicate(timeout=60)[1]
    assert run.returncode == 7


def test_ctrl_c_ends_a_report_quietly_and_by_that_signal(tmp_path):
    pipe = tmp_path / "gpu.csv"
    os.mkfifo(pipe)
    command = [sys.executable, "-m", "whyidle", "report", str(pipe)]
    report = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with open(pipe, "w"):  # This returns once the report is reading.
        report.send_signal(signal.SIGINT)
    output = report.communicate(timeout=60)[0]
    assert (report.returncode, output) == (-signal.SIGINT, "")
