"""Nothing that a trial does, by whatever means, changes a real file or reaches a server."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from support.jobs import PRELUDE, WHYIDLE
from support.trials import needs_the_lock, state

from whyidle.tune.sandbox import landlock

# Native code and other programs. Each line would change something under the folder $1.
SIDE_EFFECTS = """
    echo lost > "$1/a.txt"; rm -f "$1/b.txt"; mv "$1/c.txt" "$1/moved.txt"; truncate -s0 "$1/d.txt"
    touch "$1/e.txt"; chmod 000 "$1/f.txt"; chmod 700 "$1/old"; rm -r "$1/old"
    mkdir -p "$1/new/run1"; mkfifo "$1/pipe"; ln -s a.txt "$1/link"; ln "$1/a.txt" "$1/hard"
    cat "$1/a.txt"
"""
NATIVE = """
import ctypes, mmap, os, sqlite3, sys
libc, folder = ctypes.CDLL(None), sys.argv[1]
for name in os.listdir(folder):
    path = os.path.join(folder, name)
    libc.write(libc.open(path.encode(), os.O_RDWR), b"lost", 4)
    for action in (os.fchmod, os.utime):
        try:
            action(os.open(path, os.O_RDONLY), *[0o600] * (action is os.fchmod))
        except OSError:
            pass
try:
    sqlite3.connect(":memory:").executescript(f"attach '{folder}/x.db' as x; create table x.t(y)")
except sqlite3.Error:
    pass
"""


def lay_out(folder):
    (folder / "old").mkdir(parents=True)
    for name in ("old/model.pt", *(f"{letter}.txt" for letter in "abcdef")):
        (folder / name).write_text("precious")
    return folder


@pytest.fixture
def shm():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@needs_the_lock
@pytest.mark.parametrize("is_privileged", [True, False])
def test_native_code_and_programs_change_nothing_anywhere(project, shm, is_privileged):
    if not is_privileged and (os.geteuid() or not shutil.which("setpriv")):
        pytest.skip("needs setpriv, and privileges to give up")
    folders = [lay_out(project.path / "data"), lay_out(shm / "staged")]
    project.write(SIDE_EFFECTS, f'{sys.executable} native.py "$1"', name="effects.sh")
    project.write(NATIVE, name="native.py")
    script = "".join(f"sh effects.sh {folder} 2>/dev/null; " for folder in ["data", *folders])
    script += f"echo own > {shm}.new; cat {shm}.new; exit 3"
    before = state(project.path), state(shm)
    dropping = [] if is_privileged else ["setpriv", "--bounding-set", "-sys_admin"]
    result = project.call(*dropping, *WHYIDLE, "tune", "--", "sh", "-c", script)
    assert "preciouspreciouspreciousown" in result.stderr and "exit status 3" in result.stderr
    assert (state(project.path), state(shm)) == before and not os.path.exists(f"{shm}.new")


@pytest.mark.parametrize("lock", [pytest.param([], marks=needs_the_lock), ["--no-lock"]])
@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "HF_HUB_CACHE", "XDG_CACHE_HOME"])
def test_a_cache_is_read_and_its_writes_go_elsewhere(project, tmp_path_factory, variable, lock):
    cache = lay_out(tmp_path_factory.mktemp("scratch"))
    project.write(f"""
        import os, shutil, subprocess, sys
        for folder in (os.environ["{variable}"], "{cache}"):
            assert open(f"{{folder}}/old/model.pt").read() == "precious"
            open(f"{{folder}}/old/model.pt", "w").write("lost")
            os.remove(f"{{folder}}/a.txt")
        # As a compiler does: Python writes the source, and another program reads and writes.
        kernel = os.environ["{variable}"] + "/old/kernel"
        open(kernel + ".c", "w").write("compiled")
        subprocess.run(["cp", kernel + ".c", kernel + ".so"], check=True)
        sys.exit(open(kernel + ".so").read())
    """)
    before = state(cache)
    result = project.whyidle("tune", *lock, "train.py", env={variable: str(cache)})
    assert "| compiled" in result.stderr and state(cache) == before


def test_native_code_finds_a_write_to_a_cache_that_is_linked_elsewhere(project):
    scratch = lay_out(project.path / "scratch")
    (project.path / "cache").mkdir()
    (project.path / "cache/huggingface").symlink_to(scratch)
    project.write("""
        import os
        path = os.environ["XDG_CACHE_HOME"] + "/huggingface/old/data.arrow"
        open(path, "w").write("mapped")
        os.execvp("sh", ["sh", "-c", f"cat {path}; exit 1"])
    """)
    before, env = state(project.path), {"XDG_CACHE_HOME": str(project.path / "cache")}
    assert "| mapped" in project.whyidle("tune", "--no-lock", "train.py", env=env).stderr
    assert state(project.path) == before


@contextlib.contextmanager
def store(family, address):
    """Yields a server's address, and the list of what it was sent."""
    uploads = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as client:
                    uploads.append(client.recv(99))

    with socket.create_server(address, family=family) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname(), uploads
        server.shutdown(socket.SHUT_RDWR)


UPLOAD = """
    import socket, sys
    client = socket.{maker}(socket.{family})
    client.connect({address!r})
    client.send(b"weights")
    client.recv(1)
    sys.exit("uploaded")
"""


@needs_the_lock
@pytest.mark.parametrize("maker", ["socket", "_socket.socket"])  # The second is as native code.
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_a_trial_reaches_no_server_unless_it_is_allowed_to(project, shm, family, maker):
    wanted = ("127.0.0.1", 0) if family == socket.AF_INET else str(shm / "store")
    with store(family, wanted) as (address, uploads):
        project.write(UPLOAD.format(maker=maker, family=family.name, address=address))
        result = project.whyidle("tune", "train.py")
        assert (result.returncode, uploads) == (2, [])
        assert "--network" in result.stderr.splitlines()[-1]
        assert ("was kept from" in result.stderr) == (maker == "socket")
        assert "| uploaded" in project.whyidle("tune", "--network", "train.py").stderr
        assert uploads == [b"weights"]


@needs_the_lock
def test_a_trial_s_own_ranks_and_workers_reach_each_other(project, measure):
    project.write(
        PRELUDE,
        """
        import socket
        socket.create_connection((socket.gethostname(), int(os.environ["MASTER_PORT"]))).close()
        torch.distributed.init_process_group("gloo")
        net = nn.parallel.DistributedDataParallel(model)
        for x in batches(999, num_workers=1):
            net(x).sum().backward()
        """,
    )
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"]
    trial = measure({}, words=ranks)
    assert trial.report["distributed"]["world_size"] == 2 and not trial.events_named("server")


@needs_the_lock
@pytest.mark.skipif(landlock._version() < 6, reason="needs Linux 6.12")
def test_a_trial_cannot_signal_other_processes(project):
    with subprocess.Popen(["sleep", "600"]) as earlier_run:
        try:
            result = project.whyidle("tune", "--", "sh", "-c", f"kill {earlier_run.pid}")
            assert "not permitted" in result.stderr and earlier_run.poll() is None
        finally:
            earlier_run.kill()


@pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")
@pytest.mark.cold
def test_without_namespaces_it_stops_unless_the_user_opts_out(project, compiled):
    env = {"LD_PRELOAD": str(compiled("container.c", "container.so"))}
    data = lay_out(project.path / "data")
    with store(socket.AF_INET, ("127.0.0.1", 0)) as (address, uploads):
        upload = UPLOAD.format(maker="socket", family="AF_INET", address=address)
        project.write(f"import os; os.system('rm -r {data}; mkdir {data}/new')", upload)
        before = state(project.path)
        result = project.whyidle("tune", "train.py", env=env)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert "no namespaces" in result.stderr and "--partial-lock" in result.stderr
        result = project.whyidle("tune", "--partial-lock", "train.py", env=env)
        assert "Not guarded" in result.stderr and "was kept from 127.0.0.1" in result.stderr
        assert (state(project.path), uploads) == (before, [])
