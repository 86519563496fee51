"""The job keeps its arguments, streams and exit status, and trains whatever befalls the folder."""

import json
import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from support.jobs import PRELUDE, has_ended, kinds, wait_until

import whyidle
from whyidle.launch.command import torchrun_command

COLD = pytest.mark.cold
LOOP = """
    optimizer = sgd()
    for x in batches(12):
        model(x).sum().backward()
        optimizer.step()
"""
ECHO = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read(), __name__]))"


@pytest.mark.parametrize(
    "how",
    [
        ["train.py"],
        ["-u", "train.py"],
        ["-m", "train"],
        ["--", sys.executable, "train.py"],
        [sys.executable, "train.py"],
    ],
)
def test_arguments_and_streams_are_the_job_s(project, how):
    project.write(ECHO)
    arguments = ["--out", "x y", "--", "-h", ""]
    summary = project.record(*how, *arguments, input="typed")
    assert json.loads(project.result.stdout) == [arguments, "typed", "__main__"]
    assert summary["job"]["name"] in ("train.py", "train")


def test_inherited_descriptors_stay_open(project):
    project.write("import os, sys; print(os.read(int(sys.argv[1]), 9).decode())")
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    project.record("train.py", reader, pass_fds=[reader])
    assert project.result.stdout == "piped\n"


@pytest.mark.parametrize(
    ("ending", "returncode", "status", "words"),
    [
        ("sys.exit(3)", 3, "failed", "exit status 3"),
        pytest.param("1 / 0", 1, "failed", "ZeroDivisionError at train.py:", marks=COLD),
        ("os._exit(4)", 4, "failed", "exit status 4"),
        pytest.param("raise KeyboardInterrupt", -signal.SIGINT, "killed", "SIGINT", marks=COLD),
    ],
)
def test_whyidle_exits_as_the_job_did(project, ending, returncode, status, words):
    project.write(PRELUDE, LOOP, ending)
    result = project.whyidle("run", "--out", "run", "train.py")
    assert result.returncode == returncode
    assert (project.summary()["status"], project.summary()["steps"]["count"]) == (status, 12)
    assert words in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run trian.py", "'trian.py': no such file"),
        ("tune trian.py", "'trian.py': no such file"),
        ("run CUDA_VISIBLE_DEVICES=0 python train.py", "put variables before `whyidle`"),
    ],
)
def test_a_slip_gets_one_line_and_leaves_no_run(project, words, said):
    result = project.whyidle(*words.split())
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and said in result.stderr
    assert not list(project.path.iterdir())


def test_two_runs_are_not_taken_for_the_nodes_of_one(project):
    for name in ("before", "after"):
        project.whyidle("run", "--out", name, "-c", "pass")
    result = project.whyidle("report", "after", "before")
    assert result.returncode == 2 and "before and after are separate runs" in result.stderr


def test_a_missing_command_exits_as_in_a_shell(project):
    result = project.whyidle("run", "--out", "run", "--", "no-such-program")
    assert (result.returncode, result.stderr) == (
        127,
        "whyidle: no-such-program: command not found\n",
    )
    assert not (project.path / "run").exists()


@pytest.mark.parametrize("words", [["run"], ["run", "--"], ["run", "--oops", "a.py"], ["fly"], []])
def test_bad_usage_exits_2(project, words):
    result = project.whyidle(*words)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("usage: whyidle")


@pytest.mark.parametrize(("word", "meant"), [("train.py", "run train.py"), ("reprot", "report")])
def test_a_wrong_command_gets_the_likely_one(project, word, meant):
    assert f"try `whyidle {meant}`" in project.whyidle(word).stderr


@pytest.mark.cold
def test_version(project):
    assert project.whyidle("--version").stdout == f"whyidle {whyidle.__version__}\n"


def test_a_shell_script_that_changes_directory(project):
    project.write(PRELUDE, LOOP, name="code/train.py")
    project.write(
        f"cd code && {sys.executable} -c 'import torch' && {sys.executable} train.py", name="go.sh"
    )
    assert project.record("--", "sh", "go.sh")["steps"]["count"] == 12


def test_a_python_that_does_not_have_whyidle(project):
    import torch

    venv.create(project.path / "other")
    (site,) = (project.path / "other").glob("lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "whyidle" not in entry.name and entry.name not in ("psutil", "msgspec", "pynvml.py"):
            (site / entry.name).symlink_to(entry)
    project.write(PRELUDE, LOOP)
    python = project.path / "other/bin/python"
    assert project.call(python, "-c", "import whyidle", env={"PYTHONPATH": ""}).returncode == 1
    boot_only = f'PYTHONPATH="${{PYTHONPATH%%:*}}" {python} train.py'
    assert project.record("--", "sh", "-c", boot_only)["steps"]["count"] == 12


def test_the_user_s_sitecustomize_runs_and_the_path_is_unchanged(project):
    project.write("print('mine')", name="site/sitecustomize.py")
    project.write("import sys, sitecustomize; print(sitecustomize.__file__, sys.path)")
    source = Path(whyidle.__file__).parents[1]
    env = {"PYTHONPATH": f"{source}:{project.path / 'site'}", "PYTHONUNBUFFERED": "1"}
    bare = project.call(sys.executable, "train.py", env=env).stdout
    project.record("train.py", env=env)
    assert project.result.stdout == "mine\n" + bare  # The launcher is a Python too.


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["-c", "pass"], "may not have imported torch"),
        (["-I", "-c", "import torch"], "-I"),
        (["-c", "import torch"], "whyidle.step()"),
    ],
)
def test_silence_is_explained(project, words, says):
    summary = project.record(*words)
    assert kinds(summary) == ["INCOMPLETE_DATA"]
    assert says in summary["verdict"]["evidence"] + summary["verdict"]["fix"]
    assert summary["steps"]["time_ms"]["mean"] is None


def test_an_existing_run_is_never_overwritten(project):
    def contents():
        return {file: file.read_bytes() for file in project.path.glob("run/**/*") if file.is_file()}

    project.record("-c", "pass")
    before = contents()
    result = project.whyidle("run", "--out", "run", "-c", "print('trained')")
    assert (result.stdout, contents()) == ("trained\n", before)
    assert "recording to run-2" in result.stderr
    assert project.summary("run-2")["status"] == "complete"


def test_the_user_s_files_in_the_run_folder_are_kept(project):
    project.write("mine", name="run/report.html")
    project.write("""open("run/final_summary.json", "w").write('{"accuracy": 0.9}')""")
    result = project.whyidle("run", "--out", "run", "train.py")
    assert (project.path / "run/report.html").read_text() == "mine"
    assert project.summary() == {"accuracy": 0.9}
    for name in ("whyidle-report.html", "whyidle-final_summary.json"):
        assert name in result.stderr and (project.path / "run" / name).stat().st_size
    assert whyidle.load(project.path / "run")["status"] == "complete"


FOLLOW_UP = """
    import os, subprocess, sys, time, whyidle
    def until(name):
        while not os.path.exists(name):
            time.sleep(0.02)
    if sys.argv[1:]:
        open("begun", "w").close()
        until("go")
        whyidle.start("own") if "{variables}" == "OWN=1" else None
        for _ in range(50):
            whyidle.step()
        print(whyidle.start("own"), whyidle.summary(), file=open("done", "w"))
    else:
        for _ in range(5):
            whyidle.step()
        command = "{wait} {variables} exec " + sys.executable + " train.py second"
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        print(subprocess.Popen(command, shell=True, start_new_session=True, **quiet).pid)
        until({until!r})
        {ending}
"""
LATER = "until [ -e go ]; do sleep 0.02; done;"


@pytest.mark.parametrize(
    ("wait", "variables", "until", "ending", "has_its_own_run"),
    [
        (LATER, "", ".", "", True),
        (LATER, "", ".", "os.kill(os.getppid(), 9); time.sleep(9)", True),
        ("", "", "begun", "", False),
        ("", "OWN=1", "begun", "", True),
        ("touch go;", "SLURM_JOB_ID=8", "done", "", True),
    ],
    ids=[
        "later",
        "after a kill",
        "just before the end",
        "the same, with start()",
        "in another allocation",
    ],
)
def test_a_follow_up_job_leaves_the_run_alone(
    project, wait, variables, until, ending, has_its_own_run
):
    def contents():
        return {file: file.read_bytes() for file in project.path.glob("run/**/*") if file.is_file()}

    project.write(FOLLOW_UP.format(wait=wait, variables=variables, until=until, ending=ending))
    env = {"SLURM_JOB_ID": "7", "PYTHONUNBUFFERED": "1"}
    follow_up = int(project.whyidle("run", "--out", "run", "train.py", env=env).stdout)
    before = contents()
    (project.path / "go").touch()
    wait_until(lambda: has_ended(follow_up))
    assert contents() == before and whyidle.load(project.path / "run")["steps"]["count"] <= 5
    assert (project.path / "own/final_summary.json").exists() == has_its_own_run


@pytest.mark.parametrize(
    "words",
    [
        ["--out", "{name}", "-c", "pass"],
        ["--out", "train.py/{name}", "-c", "pass"],
        ["--", "{name}"],
        ["{name}.py"],
        ["--{name}=1", "train.py"],
        [
            "--out",
            "{name}",
            "-c",
            "import shutil, sys, whyidle; shutil.rmtree(whyidle.start()); whyidle.step()",
        ],
    ],
)
def test_the_user_s_text_is_inert_in_every_message(project, words):
    name = "a\x1b[2J\u202e\u2066b"
    project.write("")
    for _ in range(2):  # The second finds its folder taken.
        said = project.whyidle("run", *(word.format(name=name) for word in words)).stderr
        assert "\\x1b[2J\\u202e\\u2066b" in said and not set("\x1b\u202e\u2066") & set(said)


def test_runs_started_together_get_a_folder_each(project):
    runs = [project.start("run", "-c", "pass", stderr=subprocess.DEVNULL) for _ in range(3)]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert len(list(project.path.glob("whyidle-runs/*/final_summary.txt"))) == 3


def test_an_unwritable_folder_gets_one_warning(project):
    project.write(PRELUDE, LOOP, "print('trained')")
    result = project.whyidle("run", "--out", "train.py/run", "train.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert result.stderr.count("\n") == 1
    assert "cannot write to train.py/run" in result.stderr


def test_a_folder_that_vanishes_costs_only_the_report(project):
    project.write(PRELUDE, "import shutil; shutil.rmtree('run')", LOOP, "print('trained')")
    result = project.whyidle("run", "--out", "run", "train.py")
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert result.stderr.count("cannot write") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.cold
def test_the_launcher_opens_no_socket(project):
    project.write("import sys; print(flush=True); sys.stdin.read()")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    run = project.start("run", "--out", "run", "train.py", **pipes)
    run.stdout.readline()
    journal = project.path / "run/recordings/launcher.journal"
    for notes in (rb'"host","unix_s"', rb'"command"', rb'"(gap|gpu)","unix_s"'):  # Of each sampler.
        wait_until(lambda notes=notes: re.search(notes, journal.read_bytes()))
    launcher = psutil.Process(run.pid)
    family = [launcher, *launcher.children(recursive=True)]
    assert [process.net_connections("all") for process in family] == [[], [], []]
    run.communicate()
    assert not any(process.is_running() for process in family)


def test_pythons_own_options_get_past_torchrun():
    *_, flag, python, unbuffered, option, script = torchrun_command({}, ["-O", "train.py"])
    assert (flag, python, unbuffered) == ("--no-python", sys.executable, "-u")
    assert (option, script) == ("-O", "train.py")
