"""A trial sees its own writes, and the user's files never do."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.jobs import PRELUDE, python_path, wait_until
from support.trials import FULL_LOCK, needs_the_lock, state

from whyidle.probe.trial import overlay
from whyidle.tune.sandbox.guards import Guards
from whyidle.tune.sandbox.scratch import open_sandbox, trial

PLAN = {"steps": 8, "least_s": 0, "most_s": 60, "changes": {}, "loader_line": None, "sharded": []}
PLAN["indices"] = {}

OPERATIONS = """
import glob, io, json, os, pathlib, pickle, shutil, sqlite3, tempfile, zipfile
here, seen = pathlib.Path(os.getcwd()), []

def tried(action, *args):
    try:
        action(*args)
    except OSError as error:
        seen.append(type(error).__name__)

open("a.txt", "w").write("new")
open(here / "b.txt", "a").write("+more")
with open(b"c.txt", "r+") as file:
    file.write("X")
pathlib.Path("deep/er/d.txt").write_text("new")
io.FileIO("deep/e.txt", "w").write(b"raw")
os.close(os.open("f.txt", os.O_WRONLY | os.O_TRUNC))
os.truncate("g.txt", 1)
os.remove("h.txt")
os.replace("i.txt", "j.txt")
os.rename("moved", "renamed")
open("renamed/k.txt", "a").write("!")
shutil.rmtree(here / "old")
os.makedirs("old/again")
shutil.copytree("deep", "copy")
shutil.copy2("a.txt", "linked/l.txt")
open("link.txt", "w").write("through the link")
os.symlink(here / "m.txt", "mine")
open("mine", "w").write("through my link")
os.link("n.txt", "hard")
open("hard", "a").write("+")
open("deep/../o.txt", "w").write("dots")
os.chmod("p.txt", 0o600)
folder = os.open("deep", os.O_RDONLY)
os.unlink("q.txt", dir_fd=folder)
with tempfile.NamedTemporaryFile("w", dir="deep", delete=False) as file:
    file.write("atomic")
os.replace(file.name, "r.txt")
with tempfile.TemporaryDirectory() as name:
    open(os.path.join(name, "t"), "w").close()
with sqlite3.connect(here / "s.db") as database:
    database.execute("create table t (x)")
with sqlite3.connect("file:s2.db?mode=rwc", uri=True) as database:
    database.execute("create table t (x)")
os.chdir("deep")
open("after_chdir.txt", "w").write("inside")
os.chdir(here)
for action, *args in [
    (open, "a.txt", "x"), (open, "p.txt", "x"), (os.mkdir, "kept"), (os.rmdir, "kept"),
    (os.remove, "kept"), (open, "h.txt"), (open, "no/such", "w"), (open, "kept", "w"),
]:
    tried(action, *args)
assert pickle.loads(pickle.dumps(os.remove)) is os.remove
assert isinstance(open("a.txt", "rb").raw, io.FileIO) and open("a.txt").name == "a.txt"
for top, folders, files in os.walk("."):
    for name in folders + files:
        path = os.path.join(top, name)
        text = open(path, errors="replace").read(20) if os.path.isfile(path) else None
        seen.append(f"{path} {os.path.islink(path)} {text!r}")
print(json.dumps([sorted(seen), sorted(glob.glob("**/*.txt", recursive=True))]))
"""


def lay_out(folder):
    names = [f"{letter}.txt" for letter in "abcfghijmnopr"]
    names += ["deep/er/d.txt", "deep/e.txt", "deep/q.txt", "moved/k.txt", "old/x/y.txt"]
    for name in [*names, "kept/z.txt", "target/l.txt", "target/pointed.txt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"was {name}")
    (folder / "s.db").touch()
    (folder / "s2.db").touch()
    (folder / "linked").symlink_to("target")
    (folder / "link.txt").symlink_to("target/pointed.txt")
    return folder


@pytest.fixture
def tried(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PYTHONPATH", python_path())
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("whyidle.tune.sandbox.scratch.SHOWN_BYTES", 100_000)

    def run(*command, is_locked=False, direct=()):
        before, deadline = state(project.path), time.monotonic() + 300
        guards = FULL_LOCK if is_locked else Guards()
        with (
            open_sandbox(guards, list(map(str, direct)), print) as sandbox,
            trial(list(command), PLAN, sandbox, lambda: time.monotonic() < deadline) as ended,
        ):
            assert direct or state(project.path) == before
            return ended

    return run


@pytest.mark.parametrize("is_locked", [False, pytest.param(True, marks=needs_the_lock)])
def test_file_calls_behave_as_they_do_bare_and_change_nothing(
    project, tried, tmp_path_factory, is_locked
):
    bare = type(project)(lay_out(tmp_path_factory.mktemp("bare")))
    expected = bare.call(sys.executable, "-c", OPERATIONS)
    assert expected.returncode == 0, expected.stderr
    lay_out(project.path)
    ended = tried(sys.executable, "-c", OPERATIONS, is_locked=is_locked)
    assert ended.returncode == 0, ended.output
    assert json.loads(ended.output) == json.loads(expected.stdout)


def test_checkpoints_survive_every_way_of_saving_and_the_trial_is_stopped(project, tried):
    names = ["plain.pt", "légacy.pt", "w.safetensors", "a.npy", "jit.pt", "traced.pt", "worker.txt"]
    for name in [*names, "at_exit.pt", "term.pt"]:
        (project.path / name).write_text("precious")
    project.write(
        PRELUDE,
        """
        import atexit, signal, numpy, safetensors.torch
        from torch import save
        at = os.path.abspath
        atexit.register(save, {}, at("at_exit.pt"))
        signal.signal(signal.SIGTERM, lambda *_: save({}, at("term.pt")))
        save(model.state_dict(), at("plain.pt"))
        torch.save({}, f=at("légacy.pt"), _use_new_zipfile_serialization=False)
        safetensors.torch.save_file(model.state_dict(), at("w.safetensors"))
        numpy.save(at("a.npy"), [1])
        if hasattr(torch.jit, "script"):
            torch.jit.save(torch.jit.script(model), at("jit.pt"))
            torch.jit.trace(model, torch.ones(1, 8), check_trace=False).save(at("traced.pt"))
        import tokenizers
        tokenizers.Tokenizer(tokenizers.models.BPE()).save(at("term.pt"))
        assert "0.weight" in torch.load(at("plain.pt"), mmap=True)
        assert "0.weight" in safetensors.torch.load_file(at("w.safetensors"))
        optimizer = sgd()
        start = lambda _: open("worker.txt", "w").close()
        while True:
            for x in batches(50, num_workers=1, worker_init_fn=start):
                model(x).sum().backward()
                optimizer.step()
        """,
    )
    ended = tried(sys.executable, "train.py")
    assert (ended.returncode, ended.events[-1]["event"]) == (None, "stopped"), ended.output


@needs_the_lock
def test_other_programs_write_new_files_to_the_scratch_and_are_refused_old_ones(project, tried):
    lay_out(project.path)
    script = f"""
        echo fresh > new.log; cat new.log; rm h.txt; mkdir -p out/x; echo t > "$TMPDIR/scrap"
        echo lost > a.txt; rm -rf {project.path}/kept; truncate -s0 deep/e.txt; cat "$TMPDIR/scrap"
    """
    output = tried("sh", "-c", script, is_locked=True).output.splitlines()
    assert (output[0], output[-1]) == ("fresh", "t")
    assert sum("Read-only file system" in line for line in output) == 3


@pytest.mark.parametrize("is_locked", [False, pytest.param(True, marks=needs_the_lock)])
def test_a_writable_folder_is_really_written_to(project, tried, is_locked):
    lay_out(project.path)
    code = "for name in 'kept/new', 'kept/../a.txt': open(name, 'w').write('new')"
    tried(sys.executable, "-c", code, is_locked=is_locked, direct=[project.path / "kept"])
    assert (project.path / "kept/new").read_text() == "new"
    assert (project.path / "a.txt").read_text() == "was a.txt"


def test_a_huge_file_is_not_copied(project, tried, tmp_path_factory):
    huge = tmp_path_factory.mktemp("data") / "tokens.bin"
    with huge.open("wb") as file:
        file.truncate(2 << 30)
    ended = tried(sys.executable, "-c", f"open({str(huge)!r}, 'r+')")
    assert "too large to copy" in ended.output


DAEMON = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if not os.fork():
        open("out/pid", "w").write(f"{os.getpid()}\\n{os.environ['TMPDIR']}")
        time.sleep(600)
    os._exit(0)
while not os.path.exists("out/pid") or not open("out/pid").read():
    time.sleep(0.01)
time.sleep(float(sys.argv[1]))
"""


def test_a_daemon_does_not_outlive_its_trial(project, tried):
    (project.path / "out").mkdir()
    tried(sys.executable, "-c", DAEMON, "0", direct=[project.path / "out"])
    assert not psutil.pid_exists(int((project.path / "out/pid").read_text().split()[0]))


@pytest.mark.parametrize("signal_number", [2, 9, 15])
@pytest.mark.cold
def test_nothing_outlives_tune_however_it_ends(project, signal_number):
    tune = project.start("tune", "--writable", "out", "--", sys.executable, "-c", DAEMON, "600")
    file = project.path / "out/pid"
    pid, scratch = wait_until(lambda: file.exists() and file.read_text()).split("\n")
    tune.send_signal(signal_number)
    assert tune.wait() in (128 + signal_number, -9)
    wait_until(lambda: not psutil.pid_exists(int(pid)) and not os.path.lexists(scratch))


def test_a_folder_that_cannot_be_listed_can_still_be_passed_through(tmp_path, monkeypatch):
    def refusing(path):
        if path == str(tmp_path):
            raise PermissionError
        return os.scandir(path)

    monkeypatch.setattr(overlay, "scandir", refusing)  # Root may list anything.
    lay_out(tmp_path / "home")
    view = overlay.Overlay(str(tmp_path / "view"), {}, [])
    view.begin()
    copy = view.locate(str(tmp_path / "home/a.txt"), overlay.Access.MODIFY)
    assert copy.startswith(view.root) and Path(copy).read_text() == "was a.txt"
