"""Exports, and whyidle.summary() in the trackers that people already use."""

import json
import re
import socket
import sys
import zipfile
from itertools import pairwise

import pytest
from support.cluster import Cluster
from support.jobs import PRELUDE, ROOT

import whyidle
from whyidle.export.redact import redacted
from whyidle.pipeline import diagnose_run
from whyidle.readers.run.folder import read_run

RECORDED = ROOT / "tests/recorded/format-1-causes"


@pytest.mark.cold
def test_perfettos_slices_tile_each_ranks_steps(project):
    cluster = Cluster(2, steps=20)
    cluster.ms["input"][1] += 60
    cluster.write(lambda node: project.path / "run")
    assert project.whyidle("export", "run", "--to", "perfetto").returncode == 0
    events = json.loads((project.path / "run/timeline.json").read_text())["traceEvents"]
    names = {e.get("tid"): e["args"]["name"] for e in events if e["ph"] == "M"}
    assert {"rank 0", "rank 1"} < {e["args"]["name"] for e in events if e["ph"] == "M"}
    lanes = {
        names[tid]: [e for e in events if e["ph"] == "X" and e["tid"] == tid]
        for tid in (20, 21, 22)
    }
    assert len(lanes["steps"]) == 20 and min(e.get("ts", 0) for e in events) == 0
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(lanes["host"]))
    assert sum(e["dur"] for e in lanes["host"]) == sum(e["dur"] for e in lanes["steps"])
    waits_us = [e["dur"] for e in lanes["host"] if e["name"] == "input"]
    assert waits_us == pytest.approx([64_000] * 20, rel=0.02)
    assert "input" not in {e["name"] for e in lanes["device"]}
    assert any(e["ph"] == "C" and e["name"].startswith("GPU util") for e in events)


def test_prometheus_text_has_base_units_and_keeps_names_as_text(project):
    from prometheus_client.parser import text_string_to_metric_families

    summary = dict(whyidle.load(RECORDED))
    summary["job"]["name"] = 'a"} 1\nevil{b="\\'
    (project.path / "s.json").write_text(json.dumps(summary))
    text = project.whyidle("export", "s.json", "--to", "prometheus").stdout
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert {each.labels["script"] for each in samples} == {'a"} 1\\nevil{b="\\'}
    phases_s = sum(each.value for each in samples if each.name == "whyidle_phase_seconds")
    assert phases_s == pytest.approx(summary["steps"]["time_ms"]["mean"] / 1000)


def test_a_bundle_names_no_path_host_or_source_unless_asked(project):
    project.write(
        "import time",
        "def slowly(rows):\n    trade_secret = time.sleep(0.02)\n    return rows[0]",
        name="alice smith/private.py",
    )
    script = project.write(
        PRELUDE,
        """
        sys.path.insert(0, os.path.abspath("alice smith"))
        from private import slowly
        optimizer = sgd()
        for x in batches(40, collate_fn=slowly):
            model(x).sum().backward()
            optimizer.step()
        """,
        name="secret_plan.py",
    )
    project.record(script, "--data=/home/alice/data")

    def exported(*flags):
        result = project.whyidle("export", "run", "--to", "bundle", *flags)
        with zipfile.ZipFile(project.path / "run/bundle.zip") as archive:
            assert all(name in result.stderr for name in archive.namelist()[1:])
            return "".join(archive.read(name).decode() for name in archive.namelist())

    private = ["alice", "smith", "private.py", "secret_plan", "trade_secret =", str(project.path)]
    private.append(f'"host": "{socket.gethostname()}"')
    clean, whole = exported(), exported("--keep-names")
    assert [word for word in private if word in clean] == []
    assert all(word in whole for word in private)
    assert ".py:3 slowly" in clean and '"torch": ' in clean and "traceEvents" in clean


def test_a_bundle_keeps_words_that_the_job_shares_and_drops_quoted_paths():
    run = read_run(RECORDED)
    report, run.name = diagnose_run(run).report, "rank"
    report["job"]["name"], report["steps"]["spans_ms"] = "rank", {"model": 2.0}
    report["verdict"]["evidence"] = "shard == 'data/Jane Doe/part5' on one rank, and it's 1/2"
    clean = redacted(report, run)
    assert clean["verdict"]["evidence"] == "shard == (a path) on one rank, and it's 1/2"
    assert (clean["job"]["name"], clean["steps"]["spans_ms"]) == ("the job", {"model": 2.0})


def test_a_bundle_hides_threads_variables_and_files_that_only_notes_name():
    run = read_run(RECORDED)
    report = diagnose_run(run).report
    notes = {
        "gil": [{"thread": "upload acme-7", "stack": None}],
        "holder": [{"variable": "step", "where": "Jane Doe/keep:4"}],
    }
    run.processes[0].notes = lambda name: notes.get(name, [])
    report["verdict"]["evidence"] = '"upload acme-7" fills `step` each step at Jane Doe/keep:4'
    evidence = redacted(report, run)["verdict"]["evidence"]
    assert re.fullmatch(r'"thread-1" fills `variable-1` each step at file-\d+\.py:4', evidence)


def test_no_recording_holds_a_string_that_caused_a_recompile(real):
    job = real("""
        ask = torch.compile(lambda x, prompt: model(x) * len(prompt), backend="eager")
        for i, x in enumerate(batches(3)):
            ask(x, f"my # {i} private".upper())
    """)
    assert {each.reason[-8:] for each in job.run.processes[0].recompiles} == {"== '...'"}


def test_out_writes_through_a_link_and_spares_a_file_of_another_kind(project):
    project.write("print(1)", name="mine.py")
    (project.path / "link").symlink_to("target")
    project.write("{}", name="final_summary.json")
    words = "export", RECORDED, "--to", "perfetto", "--out", "final_summary.json"
    assert "is a run's summary" in project.whyidle(*words).stderr
    for name, status in (("mine.py", 2), ("link", 0)):
        words = "export", RECORDED, "--to", "prometheus", "--out", name
        assert project.whyidle(*words).returncode == status
    assert (project.path / "mine.py").read_text() == "print(1)"
    assert "whyidle_steps" in (project.path / "target").read_text()


def test_a_summary_has_no_timeline(project):
    result = project.whyidle("export", RECORDED / "final_summary.json", "--to", "perfetto")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_fresh_metrics_reach_tensorboard_mlflow_and_wandb(project):
    project.write(
        PRELUDE,
        """
        import mlflow, wandb, whyidle
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        mlflow.set_tracking_uri(f"file://{os.getcwd()}/mlruns")
        tracked, board, optimizer = mlflow.start_run(), SummaryWriter("board"), sgd()
        run = wandb.init(mode="offline")
        for epoch in range(2):
            for x in batches(10):
                model(x).sum().backward()
                optimizer.step()
            metrics = whyidle.summary()
            mlflow.log_metrics(metrics, step=epoch)
            run.log(metrics)
            for name, value in metrics.items():
                board.add_scalar(name, value, epoch)
        board.close()
        name = "whyidle/steps/count"
        history = mlflow.MlflowClient().get_metric_history(tracked.info.run_id, name)
        scalars = EventAccumulator("board").Reload().Scalars(name)
        logged = [[each.value for each in its] for its in (history, scalars)]
        print(json.dumps([*logged, run.summary[name]]))
        run.finish()
        """,
    )
    env = {"MLFLOW_ALLOW_FILE_STORE": "true", "WANDB_CACHE_DIR": str(project.path)}
    project.record("--", sys.executable, "train.py", env=env)
    assert json.loads(project.result.stdout) == [[10, 20], [10, 20], 20]
