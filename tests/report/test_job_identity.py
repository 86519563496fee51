"""Each summary says which run it is."""

import getpass
import io
import json
import shutil
import time
import zipfile
from datetime import datetime

from support.jobs import ROOT
from support.traces import input_bound

import whyidle
from whyidle.export.formats import bundle


def test_a_run_names_its_user_time_and_scheduler(project):
    env = {"PBS_JOBID": "4711.head", "LOGNAME": "ada-l"}
    summary = project.record("--", "true", env=env)
    job = summary["job"]
    assert summary["whyidle_version"] == whyidle.__version__
    assert (job["user"], job["scheduler_id"]) == ("ada-l", "4711.head")
    assert 0 <= time.time() - datetime.fromisoformat(job["started_at"]).timestamp() < 300

    shutil.copytree(project.path / "run", project.path / "copy")
    assert whyidle.load(project.path / "copy")["job"] == job
    project.whyidle("run", "--out", "other", "--", "true")
    other = project.summary("other")["job"]
    assert other["id"] not in (None, job["id"])
    assert other["user"] == getpass.getuser()

    data, _ = bundle(project.path / "run", False)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        texts = [archive.read(name).decode() for name in archive.namelist()]
        assert json.loads(archive.read("final_summary.json"))["job"]["id"] == job["id"]
    assert not any("ada-l" in text or "4711.head" in text for text in texts)


def test_what_was_not_recorded_is_null(tmp_path):
    old = ROOT / "tests/recorded/format-1"
    assert whyidle.load(old)["job"]["id"] and whyidle.load(old)["job"]["user"] is None
    stored = whyidle.load(old / "final_summary.json")
    assert (stored["whyidle_version"], stored["job"]["id"]) == (None, None)
    traced = whyidle.load(input_bound().save(tmp_path / "trace.json"))
    assert (traced["job"]["id"], traced["job"]["started_at"]) == (None, None)
