"""Whatever befalls a job or its machine, it ends the same way bare and wrapped."""

import os
import pty
import signal
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from fcntl import ioctl

import pytest
from support.jobs import PRELUDE, WHYIDLE, Project, environment, wait_until

import whyidle

# Weights are updated by hand, since an optimizer takes seconds to import.
LEARN = """
    from pathlib import Path
    def learn(steps):
        for x in batches(steps):
            model(x).sum().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.001 * weight.grad
        return model[0].weight.sum().item()
    def until(name):
        while not os.path.exists(name): time.sleep(0.01)
"""


def on_both_sides(project, source, drive=None, env=None, **options):
    """Requires the same status and output, and returns the wrapped side with its stderr."""

    def outcome(name, launcher):
        side = Project(project.path / name)
        side.write(PRELUDE, LEARN, source)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        job = side.popen(*launcher, "train.py", env=env, start_new_session=True, **streams)
        if drive:
            drive(job, side.path)
        output, errors = job.communicate(timeout=300, **options)
        return job.returncode, output.replace(str(side.path), ""), errors, side

    launchers = [sys.executable], [*WHYIDLE, "run", "--out", "run"]
    with ThreadPoolExecutor() as pool:
        bare, wrapped = pool.map(outcome, ("bare", "wrapped"), launchers)
    assert wrapped[:2] == bare[:2] and bare[1], wrapped[2]
    assert "Traceback" not in wrapped[2]
    return wrapped[3], wrapped[2]


def gaps(summary):
    return " | ".join(gap["what"] for gap in summary["not_measured"])


def test_sigusr1_then_a_sigterm_whose_checkpoint_takes_20_s_and_exit_3(project):
    source = """
        import signal
        def checkpoint(*_):
            time.sleep(20)
            torch.save(model.state_dict(), "last.pt")
            print(sorted(torch.load("last.pt")))
            sys.exit(3)
        signal.signal(signal.SIGTERM, checkpoint)
        signal.signal(signal.SIGUSR1, lambda *_: (print("asked"), Path("asked").touch()))
        print(learn(12))
        Path("ready").touch()
        while True: learn(4), time.sleep(0.01)
    """

    def drive(job, folder):
        for name, number in (("ready", signal.SIGUSR1), ("asked", signal.SIGTERM)):
            wait_until((folder / name).exists)
            job.send_signal(number)

    side, _ = on_both_sides(project, source, drive)
    assert side.summary()["job"]["exit_code"] == 3


@pytest.mark.parametrize("launcher", [[sys.executable], [*WHYIDLE, "run", "--out", "run"]])
def test_tqdm_pdb_and_ctrl_c_in_a_terminal(project, launcher):
    source = """
        from tqdm import tqdm
        for _ in tqdm(range(3)):
            learn(4)
        class Stops(nn.Linear):
            def forward(self, x):
                breakpoint()
                return x
        Stops(8, 8)(torch.ones(4, 8))
        import os
        os.write(1, b"going " + b"on")  # pdb's own print would fail within one of ours.
        while True: learn(4)
    """
    project.write(PRELUDE, LEARN, source)
    keyboard, terminal = pty.openpty()
    ioctl(terminal, termios.TIOCSWINSZ, bytes([24, 0, 80, 0, 0, 0, 0, 0]))
    job = subprocess.Popen(
        [*launcher, "train.py"],
        cwd=project.path,
        env=environment(),
        start_new_session=True,
        preexec_fn=lambda: ioctl(0, termios.TIOCSCTTY, 0),
        **dict.fromkeys(("stdin", "stdout", "stderr"), terminal),
    )
    screen = bytearray()
    for prompt, keys in (
        (b"(Pdb)", b"p x.shape\n"),
        (b"Size([4, 8])", b"c\n"),
        (b"going on", b"\3"),
    ):
        while prompt not in screen:
            screen += os.read(keyboard, 4096)
        os.write(keyboard, keys)
    assert b"| 3/3 [" in screen
    # Once it has been told to continue, pdb takes Ctrl+C for itself.
    while screen.count(b"Program interrupted") == 0:
        screen += os.read(keyboard, 4096)
    os.write(keyboard, b"import os; os._exit(5)\n")
    assert job.wait() == 5


@pytest.fixture(scope="module")
def disk(compiled):
    return {"LD_PRELOAD": str(compiled("disk.c", "disk.so"))}


@pytest.mark.parametrize(
    ("state", "why"),
    [("read-only", "Read-only"), pytest.param("full", "No space", marks=pytest.mark.slow)],
)
def test_a_disk_that_is_no_use_from_the_start(project, disk, state, why):
    project.write("", name=f"wrapped/{state}")
    _, said = on_both_sides(project, "print(learn(12))", env=disk)
    assert said.count("\n") == 1 and why in said


@pytest.mark.parametrize("state", ["full", "stalled"])
def test_a_disk_that_fails_for_a_while_loses_nothing(project, disk, state):
    source = f"""
        learn(10), time.sleep(0.5), Path("{state}").touch()
        for _ in range(10): learn(10), time.sleep(0.1)
        os.remove("{state}")
        print(learn(10))
    """
    side, said = on_both_sides(project, source, env=disk)
    assert said.count("cannot write") == (state == "full")
    assert side.summary()["steps"]["count"] == 120 and "part of the run" not in gaps(side.summary())


@pytest.mark.parametrize(("state", "why"), [("full", "No space"), ("stalled", "does not answer")])
def test_a_disk_that_fails_for_good_costs_only_the_rest_of_the_run(project, disk, state, why):
    source = f"""
        import whyidle
        learn(10), whyidle.summary(), Path("{state}").touch()
        print(learn(10))
        sys.exit(3)
    """
    side, said = on_both_sides(project, source, env=disk)
    assert said.count(why) == 2 and "no report" in said
    assert whyidle.load(side.path / "run")["steps"]["count"] >= 10


@pytest.mark.parametrize("fault", ["lost", "hang_later", "crash"])
def test_the_driver_fails_mid_run(project, nvml, fault):
    source = "for _ in range(40): print(learn(1)), time.sleep(0.1)"
    side, _ = on_both_sides(project, source, env={**nvml, "NVML_FAULT": fault})
    assert "GPU readings of the last" in gaps(side.summary())
    assert side.summary()["steps"]["count"] == 40


def test_a_crash_inside_nvml_spares_a_job_that_records_itself(project, nvml):
    project.write("""
        import os, time, whyidle
        journal = whyidle.start("run") / "recordings/launcher.journal"
        while b"crashed" not in journal.read_bytes():
            time.sleep(0.05)
        try:
            os.wait()
        except ChildProcessError:
            print("no child of whyidle's")
    """)
    result = project.call(sys.executable, "train.py", env={**nvml, "NVML_FAULT": "crash"})
    assert (result.returncode, result.stdout) == (0, "no child of whyidle's\n")
