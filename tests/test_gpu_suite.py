"""`make gpu` still runs on its machine, leaves no GPU test out, and fails when it should."""

import importlib
import os
import sys
import tarfile

import pytest
from support.jobs import ROOT, need_the_simulator


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    return importlib.import_module


def test_the_quick_part_of_the_rehearsal(project):
    need_the_simulator()
    env = {"STAGES": "jobs,calls,window", "JOBS": "launch-bound", "RESULTS": "results"}
    result = project.call(sys.executable, ROOT / "benchmarks/gpu/rehearse.py", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    name, _, live, traced, *idle, agrees = result.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (name, live, agrees) == ("launch-bound", "LAUNCH_BOUND", "yes") and traced
    assert all(int(share.rstrip("%")) > 50 for share in idle)
    assert "| Tensor.item |" in (project.path / "results/log.txt").read_text()
    with tarfile.open(project.path / "results/jobs.tar.gz") as archive:
        assert {os.path.splitext(name)[1] for name in archive.getnames()} == {".journal", ".json"}


def test_every_file_with_a_gpu_test_is_in_a_stage_and_needs_only_that_machine(project, suite):
    stages = suite("stages")
    staged = [
        path
        for stage in stages.STAGES.values()
        if isinstance(stage, stages.Tests)
        for path in stage.paths()
    ]
    marked = [f for f in ROOT.glob("tests/**/*.py") if "mark" + ".gpu" in f.read_text()]
    assert sorted(staged) == sorted(marked)

    rehearsal = suite("rehearse")
    rehearsal.link((*rehearsal.ON_THE_MACHINE, *rehearsal.CARRIED), project.path / "site-packages")
    words = "-S", "-m", "pytest", "-p", "no:cacheprovider", "--co", "-q", "-m", "gpu", *staged
    result = project.call(
        sys.executable, *words, env={"PYTHONPATH": f"site-packages:{ROOT / 'src'}"}
    )
    assert result.returncode == 0, result.stdout


def test_a_stage_that_fails_hangs_or_runs_nothing_does_not_stop_the_next(
    project, suite, monkeypatch
):
    run, stages, results = suite("run"), suite("stages"), suite("results")
    report = project.write("<testsuite><testcase><skipped/></testcase></testsuite>", name="t.xml")

    def stage(code, limit_s=60, test_report=None):
        return lambda folder, _: [stages.Command("it", ["-c", code, folder], limit_s, test_report)]

    record = """if True:
        import os, sys
        for name, size in (("small", 9), ("huge", 1 << 16)):
            open(f"{sys.argv[1]}/{name}.journal", "wb").write(os.urandom(size))
    """
    made_up = {
        "fails": stage("1 / 0"),
        "hangs": stage("import time; time.sleep(600)", 0.2),
        "skips": stage("pass", test_report=report),
        "empty": lambda *_: [],
        "records": stage(record),
    }
    monkeypatch.setattr(run, "STAGES", made_up)
    monkeypatch.setattr(run, "SHORTEST_COMMAND_S", 0)
    monkeypatch.setattr(results, "LARGEST_FILE_BYTES", 1 << 15)
    saved = results.Results(project.path / "results")
    failed = run.run_stages(list(made_up), stages.Options(project.path, False, []), saved, 600)
    assert [line.split()[0] for line in failed] == ["fails", "hangs", "skips", "empty"]
    assert "ZeroDivisionError" in (saved.folder / "log.txt").read_text()
    with tarfile.open(saved.folder / "records.tar.gz") as archive:
        assert archive.getnames() == ["records/small.journal"]
