"""One folder for all of a cluster's runs, tried as several users."""

import contextlib
import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.jobs import ROOT, environment
from support.namespaces import isolated
from support.slurm import slurm_start_up

from whyidle import cli
from whyidle.final_report import save_and_print_report
from whyidle.launch.recording import Recording

ANA, BO, LEAD = 61001, 61002, 61003
LEADS = 61100

SLOW_INPUT = """
import time, torch
def collate(samples):
    time.sleep(0.05)
    return torch.ones(4, 8)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.utils.data.DataLoader(range(30), collate_fn=collate):
    model(x).sum().backward()
    optimizer.step()
"""

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")


@contextlib.contextmanager
def acting_as(uid, umask=0o022):
    groups = os.getgroups()
    old_umask = os.umask(umask)
    os.setgroups([LEADS] * (uid == LEAD))
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(os.getgid())
        os.setgroups(groups)
        os.umask(old_umask)


def record(out=None):
    recording = Recording(out, "train.py")
    recording.finish(0)
    save_and_print_report(recording)
    return recording.folder


@pytest.fixture
def shared(monkeypatch, capsys):
    """As the manual sets it up. Other users cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        monkeypatch.chdir(top)
        cli.main(["history", str(record(Path("first")))])  # Root imports all that is needed.
        capsys.readouterr()
        folder = Path(top, "shared")
        folder.mkdir()
        os.chown(folder, 0, LEADS)
        folder.chmod(0o3773)
        monkeypatch.setenv("WHYIDLE_RUNS_DIR", str(folder))
        yield folder
        monkeypatch.undo()


def with_the_default_acl(folder):
    """What `setfacl -d -m g::-,g:leads:rX,o::-` stores."""
    entries = [(0x01, 7, -1), (0x04, 0, -1), (0x08, 5, LEADS), (0x10, 5, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")


def history(folder, capsys):
    capsys.readouterr()
    assert cli.main(["history", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("umask", "has_acl"), [(0o022, False), (0, False), (0o077, True)])
def test_only_its_user_and_the_leads_can_read_a_run(shared, capsys, umask, has_acl):
    if has_acl:
        with_the_default_acl(shared)
    with acting_as(ANA, umask):
        run = record()
    assert run.parent == shared
    with acting_as(BO, umask):
        assert record(shared / "bo/first") == shared / "bo/first"
        for attempt in (
            (run / "final_summary.json").read_text,
            (run / "recordings/launcher.journal").read_bytes,
            (run / "planted").touch,
            lambda: run.rename(shared / "mine"),
            lambda: os.listdir(shared),
        ):
            with pytest.raises(PermissionError):
                attempt()
    with acting_as(ANA), pytest.raises(PermissionError):
        os.listdir(shared / "bo/first")
    with acting_as(LEAD):
        found = history(shared, capsys)
        assert (run / "recordings/launcher.journal").read_bytes()
    assert (found["runs"], found["unreadable"]) == (2, [])


@pytest.mark.parametrize(("group", "mode"), [(0, 0o1777), (BO, 0o3771)])
def test_a_folder_that_names_no_readers_keeps_runs_private(shared, capsys, group, mode):
    os.chown(shared, ANA, group)
    shared.chmod(mode)
    with acting_as(ANA):
        record()
    with acting_as(BO):
        record()
        found = history(shared, capsys)
    assert (found["runs"], found["skipped"]["unreadable"]) == (1, 1)


def test_names_that_another_user_took_first_are_passed_over(shared):
    with acting_as(ANA):
        (shared / "thesis").mkdir()
    with acting_as(BO, umask=0):
        (shared / "run").mkdir()
        (shared / "run-2").symlink_to("thesis")
        (shared / "run-3").symlink_to("nowhere")
        (shared / "run-4").touch()
    record(shared / "run-5")
    (shared / "by-root").mkdir()
    (shared / "by-root").chmod(0o777)
    with acting_as(ANA):
        assert record(shared / "run") == shared / "run-6"
        assert record(shared / "by-root") == shared / "by-root"
    assert [*(shared / "run").iterdir(), *(shared / "thesis").iterdir()] == []


def test_a_shared_working_directory(shared, monkeypatch):
    monkeypatch.delenv("WHYIDLE_RUNS_DIR")
    monkeypatch.chdir(shared)
    with acting_as(BO, umask=0):
        Path("whyidle-runs").mkdir()
    with acting_as(ANA):
        assert record().parent == record().parent == Path("whyidle-runs-2")
    assert Path("whyidle-runs-2/.gitignore").exists()


@pytest.mark.slow
def test_slurm_records_every_users_batch_job(shared, capsys):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "setpriv"))):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    here = shared.parent
    shutil.copytree(ROOT / "examples/cluster", here / "etc")
    (here / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost=localhost\nSlurmUser=root\n"
        f"AuthInfo=socket={here}/munge.socket\nStateSaveLocation={here}/state\n"
        f"SlurmdSpoolDir={here}/spool\nSlurmctldPidFile={here}/slurmctld.pid\n"
        f"SlurmdPidFile={here}/slurmd.pid\nProctrackType=proctrack/linuxproc\n"
        f"SelectType=select/cons_tres\nSlurmdParameters=config_overrides\n"
        f"CommunicationParameters=NoInAddrAny\nNodeName=localhost CPUs=2\n"
        f"PartitionName=all Nodes=localhost Default=YES\nTaskProlog={here}/etc/task_prolog.sh\n"
    )
    work = here / "work"
    work.mkdir()
    work.chmod(0o1777)
    (work / "train.py").write_text(SLOW_INPUT)
    (work / "plain.sh").write_text('#!/bin/bash\nsrun python train.py\necho "$1"\nexit 3\n')
    (work / "wrapped.sh").write_text("#!/usr/bin/env bash\nwhyidle run train.py\n")
    (work / "empty.sh").write_text("#!/bin/bash\n")
    users = "".join(f"u{uid}:x:{uid}:{uid}::{work}:/bin/bash\n" for uid in (ANA, BO))
    (here / "passwd").write_text(Path("/etc/passwd").read_text() + users)
    script = f"""
        hostname localhost
        mount --bind passwd /etc/passwd
        {slurm_start_up(here)}
        cd work
        as() {{ setpriv --reuid $1 --regid $1 --clear-groups --reset-env env PATH="$PATH" \\
            SLURM_CONF={here}/slurm.conf WHYIDLE_RUNS_DIR={shared} "${{@:2}}"; }}
        as {ANA} sbatch --wait plain.sh 'two words' || echo "status $?"
        as {BO} sbatch --wait wrapped.sh
        as {BO} sbatch --wait --wrap 'bash -c true'
        as {BO} WHYIDLE_OFF=1 sbatch --wait empty.sh
    """
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    result = subprocess.run(
        isolated(script, "--pid", "--fork", "--mount-proc", "--kill-child"),
        env=environment(SLURM_CONF=f"{here}/slurm.conf", PATH=path),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert "status 3" in result.stdout
    assert "two words\n" in (work / "slurm-1.out").read_text()
    assert sorted(run.stat().st_uid for run in shared.iterdir()) == [ANA, BO, BO]
    with acting_as(LEAD):
        assert cli.main(["history", str(shared), "--json", "--by", "user"]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert {each["key"]: each["runs"] for each in groups} == {f"u{ANA}": 1, f"u{BO}": 1}
    assert all(each["lost_hours"] * 3600 > 0.7 for each in groups)


def test_a_run_made_through_sudo_is_its_callers(shared, monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(ANA))
    with acting_as(ANA):
        (shared / "mine").mkdir()
    assert record(shared / "mine") == shared / "mine"
    summary = record() / "final_summary.json"
    with acting_as(ANA):
        assert summary.read_text()
    with acting_as(BO), pytest.raises(PermissionError):
        summary.read_text()
