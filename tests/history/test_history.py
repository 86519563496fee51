"""`whyidle history`: its totals, what it counts once or skips, and its outputs."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from pytest import approx
from support.cluster import Cluster
from support.jobs import ROOT
from support.model_summaries import model_with
from support.past_runs import finding, store, summary
from support.traces import input_bound

from whyidle import cli
from whyidle.pipeline import report_on
from whyidle.report.cost import priced

RECORDED = ROOT / "tests/recorded"
STORAGE = finding("INPUT_BOUND", 40, "storage", "data.py:7", fix_speedup=1.25)
CHECKPOINT = finding("RESIDUAL_HEAVY", 25, "checkpoint", "train.py:30")
SYNC = finding("SYNC_BOUND", 45, where="train.py:22")


@pytest.fixture
def history(tmp_path, capsys):
    def run(*words, paths=(tmp_path,)):
        assert cli.main(["history", *map(str, paths), "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def lost_by_key(found):
    return {group["key"]: group["lost_hours"] for group in found["groups"]}


def a_month(root):
    """Took 80 + 20 + 4 + 6 = 110 hours. Lost 32 + 20, 8, 1.8 and 0: 61.8."""
    large = summary(0, STORAGE, CHECKPOINT, hours=10, ranks=8)
    store(root / "ana/large", {**large, "model": model_with(mfu_pct=20)})
    small = summary(10, STORAGE, hours=10, ranks=2)
    store(root / "ana/small", {**small, "model": model_with(mfu_pct=45)})
    store(root / "bo/deep/er", summary(20, SYNC, hours=4, user="bo", script="tune.py"))
    store(root / "bo", summary(30, hours=6, user="bo"), name="saved.json")
    return root


def test_totals_groups_and_fixes(tmp_path, history):
    a_month(tmp_path)
    found = history("--price-per-hour", "2")
    assert (found["runs"], found["hours"], found["lost_hours"]) == approx((4, 110, 61.8))
    assert (found["cost"], found["lost_cost"], found["mfu_pct"]) == approx((220, 123.6, 25))
    assert [(each["key"], each["runs"], each["lost_hours"]) for each in found["groups"]] == [
        ("INPUT_BOUND/storage", 2, approx(40)),
        ("RESIDUAL_HEAVY/checkpoint", 1, approx(20)),
        ("SYNC_BOUND", 1, approx(1.8)),
    ]
    lines = {"data.py:7": 40, "train.py:30": 20, "train.py:22": 1.8}
    assert lost_by_key(history("--by", "line")) == approx(lines)
    assert lost_by_key(history("--by", "user")) == approx({"ana": 60, "bo": 1.8})
    assert lost_by_key(history("--by", "script")) == approx({"train.py": 60, "tune.py": 1.8})
    # The loader's fix gains 1.25x, which is a fifth of 100 hours and not all of the 40.
    saved = {fix["where"]: fix["saved_hours"] for fix in found["fixes"]}
    assert saved == approx({"data.py:7": 20, "train.py:30": 20, "train.py:22": 1.8})
    assert history()["cost"] is None


def test_real_runs_beside_made_up_ones(tmp_path, history):
    a_month(tmp_path)
    late = Cluster(4, steps=61, jitter=0)
    late.ms["input"][2] += 50
    late.write(lambda node: tmp_path / "late")  # It has journals, and no summary.
    shutil.copytree(RECORDED / "format-1-causes", tmp_path / "old")
    # A step is 95 ms, 5 ms of communication and the 50 ms wait. 1 s passes before and after.
    late_s, late_lost_s = 4 * (2 + 61 * 0.150), 4 * 60 * 0.050
    old_s, old_lost_s = 5.16182, 15 * 0.055991  # Its sync lies within that wait for data.
    found = history("--by", "line")
    assert found["runs"] == 6
    assert 3600 * (found["hours"] - 110) == approx(late_s + old_s, rel=0.01)
    assert 3600 * (found["lost_hours"] - 61.8) == approx(late_lost_s + old_lost_s, rel=0.03)
    assert 3600 * lost_by_key(found)["train.py:8"] == approx(old_lost_s, rel=1e-4)

    report = priced(report_on(tmp_path / "late"), 3)
    alone = history("--price-per-hour", "3", paths=[tmp_path / "late"])
    assert alone["cost"] == approx(report["cost"]["total"])
    assert alone["lost_cost"] == approx(report["verdict"]["saved_cost"], rel=0.03)


@pytest.mark.parametrize(
    ("findings", "lost_pct"),
    [
        ([STORAGE, SYNC], {"INPUT_BOUND/storage": 40, "SYNC_BOUND": 5}),
        ([SYNC, STORAGE, CHECKPOINT], {"SYNC_BOUND": 45, "RESIDUAL_HEAVY/checkpoint": 20}),
        ([STORAGE, finding("CPU_CONTENTION", 30)], {"INPUT_BOUND/storage": 40}),
        ([finding("INPUT_STRAGGLER", 30), STORAGE],
         {"INPUT_STRAGGLER": 30, "INPUT_BOUND/storage": 10}),
        ([finding("SLOWING_DOWN", 70), finding("LATER_KIND", 70)],
         {"SLOWING_DOWN": 70, "LATER_KIND": 30}),
        ([finding("INPUT_BOUND", 5000)], {"INPUT_BOUND": 100}),
        ([finding("DEBUG_MODE", speedup=4)], {"DEBUG_MODE": 75}),
        ([finding("THROTTLED", speedup_range=[1, 2])], {}),
        ([finding("SMALL_BATCH", speedup=2, severity="info"), finding("INPUT_BOUND", -5)], {}),
        ([finding("SLOW_START", speedup=2, saved_s=1800)], {"SLOW_START": 50}),
        ([finding("SLOW_START", speedup_range=[1, 1.25])], {"SLOW_START": 20}),
        ([finding("HANG", saved_s=900), CHECKPOINT], {"HANG": 25, "RESIDUAL_HEAVY/checkpoint": 25}),
        ([finding("HANG", saved_s=9000), CHECKPOINT], {"HANG": 100}),
    ],
)  # fmt: skip
def test_time_that_two_findings_name_counts_once(tmp_path, history, findings, lost_pct):
    store(tmp_path, summary(0, *findings))
    found = history()
    assert lost_by_key(found) == approx({key: pct / 100 for key, pct in lost_pct.items()})
    assert found["lost_hours"] <= found["hours"]
    assert all(fix["saved_hours"] <= fix["lost_hours"] for fix in found["fixes"])


def test_an_older_summarys_hang_is_the_time_after_its_last_step(tmp_path, history):
    hung = summary(0, finding("HANG", severity="critical"), ranks=4)
    hung["stages_s"].update(startup=360, total=3600 + 360 + 1800)
    store(tmp_path, {**hung, "status": "killed"})
    assert history()["lost_hours"] == approx(2)


def test_copies_count_once(tmp_path, history):
    run = store(tmp_path / "runs/run", summary(0, STORAGE))
    (run / "report.html").touch()
    shutil.copytree(run, tmp_path / "backup")
    store(tmp_path / "runs", summary(0, STORAGE), name="run.json")
    store(tmp_path / "a", {**summary(0, SYNC, hours=0.5), "status": "running"}, name="early.json")
    (tmp_path / "runs/latest").symlink_to("run")
    (tmp_path / "link").symlink_to("runs")
    found = history(paths=[tmp_path, tmp_path / "link", run, run / "final_summary.json"])
    assert (found["runs"], found["hours"], found["lost_hours"]) == approx((1, 1, 0.4))
    assert found["skipped"]["copies"] == 3


def test_summaries_with_no_id(tmp_path, history):
    for name in ("format-1", "format-1-ranks"):
        shutil.copytree(RECORDED / name, tmp_path / name)
        shutil.copy(RECORDED / name / "final_summary.json", tmp_path / f"{name}.json")
    store(tmp_path / "again", report_on(tmp_path / "format-1"))  # This one has an id.
    shutil.copy(RECORDED / "format-1-causes/final_summary.json", tmp_path / "alone.json")
    shutil.copy(tmp_path / "alone.json", tmp_path / "alone-copy.json")
    stored = [
        json.loads(path.read_text()) for path in RECORDED.glob("format-1*/final_summary.json")
    ]
    whole_s = sum(each["stages_s"]["total"] * len(each["ranks"]) for each in stored)
    found = history("--by", "user")
    assert (found["runs"], found["hours"]) == (3, approx(whole_s / 3600))
    assert list(lost_by_key(found)) == ["unknown"]


def test_a_stale_summary_gives_way_to_its_journals(tmp_path, history):
    Cluster(2).write(lambda node: tmp_path)
    report = report_on(tmp_path)
    whole_s = report["stages_s"]["total"]
    store(tmp_path, {**report, "status": "running", "stages_s": {**report["stages_s"], "total": 1}})
    found = history()
    assert (found["runs"], found["hours"]) == (1, approx(2 * whole_s / 3600))


def test_a_folder_for_each_node_bills_each_rank_once(tmp_path, history):
    Cluster(4, steps=61, per_node=2, jitter=0).write(lambda node: tmp_path / str(node))
    found = history()
    assert (found["runs"], 3600 * found["hours"]) == approx((1, 4 * (2 + 61 * 0.1)), rel=0.01)


def test_nodes_of_different_jobs_stay_apart(tmp_path, history):
    nodes = [(0, [2, 3], 1), (0, [0, 1], 2), (0, [2, 3], 1), (5, [0, 1], 1)]
    for number, (day, missing, hours) in enumerate(nodes):
        report = summary(day, STORAGE, hours=hours)
        report["job"]["id"] = str(number)
        report["distributed"] = {"world_size": 4, "missing_ranks": missing}
        store(tmp_path / str(number), report)
    found = history()
    assert (found["runs"], found["hours"], found["lost_hours"]) == approx((3, 10, 4))
    assert [(group["runs"], group["lost_hours"]) for group in found["groups"]] == [(3, approx(4))]


def test_a_run_around_another_is_not_billed_too(tmp_path, history):
    inner, outer = summary(0, ranks=8), summary(0, hours=1.1, script="job.sh")
    outer["steps"]["count"] = 0
    for name, report in (("inner", inner), ("outer", outer)):
        report["job"]["scheduler_id"] = "81"
        store(tmp_path / name, report)
    assert history()["hours"] == 8


def test_attach_counts_its_window_unless_a_run_covers_it(tmp_path, history):
    for name, number, hours in (("run", 0, 48), ("during", 1, 0.5), ("later", 3, 0.25)):
        report = summary(number, finding("INPUT_BOUND", speedup=2, saved_s=450), hours=hours)
        report["ranks"] = [{"rank": 0, "host": "node1"}]
        if name != "run":
            report["attached"] = {"pid": 7}
            report["steps"]["count"] = 0
        store(tmp_path / name, report)
    found = history()
    assert (found["runs"], found["hours"], found["lost_hours"]) == approx((2, 48.25, 0.25))
    report["job"].update(id="beside", started_at=summary(1)["job"]["started_at"])
    report["conditions"]["command"] += " --lr 3"
    store(tmp_path / "another job", report)
    assert history()["runs"] == 3


def test_traces_logs_and_servers_have_no_hours(tmp_path, history):
    trace = tmp_path / "trace.json"
    input_bound().save(trace)
    log = tmp_path / "gpu.csv"
    rows = [f"2026/03/01 12:{minute:02}:00.000, 10 %" for minute in range(60)]
    log.write_text("\n".join(["timestamp, utilization.gpu [%]", *rows]))
    store(tmp_path / "of-trace", report_on(trace))
    store(tmp_path / "of-log", report_on(log))
    store(tmp_path / "server", {**summary(0, script="vLLM"), "serving": {"source": "vLLM"}})
    found = history()
    assert (found["runs"], found["hours"], found["groups"]) == (0, 0, [])
    assert (found["skipped"]["not_jobs"], found["skipped"]["foreign"]) == (3, 2)


def test_bad_files_are_counted_and_skipped(tmp_path, history):
    text = json.dumps(summary(0, STORAGE))
    bad = {
        "cut": text[:900],
        "empty": "",
        "newer": text.replace('"schema_version": 1', '"schema_version": 2'),
        "absurd": text.replace('"total": 3600.0', '"total": 1e300'),
        "deep": '{"schema_version": 1, "findings": [], "x": ' + "[" * 100_000,
    }
    for name, content in bad.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "final_summary.json").write_text(content)
    for name in ("huge", "pipe", "piped/recordings", "junk/recordings", "audio/recordings"):
        (tmp_path / name).mkdir(parents=True)
    with (tmp_path / "huge/final_summary.json").open("w") as file:
        file.truncate(1 << 33)
    os.mkfifo(tmp_path / "pipe/final_summary.json")
    os.mkfifo(tmp_path / "piped/recordings/launcher.journal")
    (tmp_path / "junk/recordings/launcher.journal").write_bytes(bytes(range(256)))

    os.mkfifo(tmp_path / "fifo.json")
    (tmp_path / "loop.json").symlink_to("loop.json")
    (tmp_path / "gone").symlink_to("nowhere")
    (tmp_path / "audio/recordings/a.wav").touch()
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    with (tmp_path / "annotations.json").open("w") as file:
        file.truncate(1 << 33)
    shutil.copy(ROOT / "tests/data/traceml-0.5.0-summary.json", tmp_path / "final_summary.json")
    (store(tmp_path / "good", summary(1, STORAGE)) / "up").symlink_to("..")

    def contents():
        paths = [Path(top, name) for top, *names in os.walk(tmp_path) for name in sum(names, [])]  # noqa: RUF017
        return {path: path.lstat().st_mtime_ns for path in paths}

    before = contents()
    found = history()
    assert (found["runs"], found["lost_hours"]) == (1, approx(0.4))
    assert (found["skipped"]["unreadable"], found["skipped"]["foreign"]) == (9, 7)
    assert all(str(tmp_path) in why and "\n" not in why for why in found["unreadable"])
    assert contents() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_summary_that_was_saved_again(tmp_path, history, encoding):
    text = json.dumps(summary(0, STORAGE), sort_keys=True, indent=1).replace("\n", "\r\n")
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    assert history()["lost_hours"] == approx(0.4)


def test_since(tmp_path, history, monkeypatch):
    a_month(tmp_path)
    assert history("--since", "2026-03-11T12:00:00Z")["hours"] == approx(30)
    assert history("--since", "2026-03-15")["skipped"]["earlier"] == 2
    monkeypatch.setattr("time.time", lambda: 1775044800.0)  # Noon on 1 April 2026, in UTC.
    assert [history("--since", age)["runs"] for age in ("12h", "2d", "2w")] == [0, 1, 2]


def test_bad_usage(tmp_path, capsys):
    assert cli.main(["history", str(tmp_path / "missing")]) == 2
    assert capsys.readouterr().err.endswith("missing: No such file or directory\n")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["history", str(tmp_path), "--since", "3m"])


def test_the_table(tmp_path, capsys):
    store(a_month(tmp_path) / "odd", summary(5, hours=10, user="\x1b[2J" + "x" * 200))
    assert cli.main(["history", str(tmp_path), "--by", "user", "--price-per-hour", "2"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("whyidle: 5 runs from 2026-03-01 to 2026-03-31.\n61.8 h of 120 h were")
    assert "ana 2 100 h 60.0 h 25% 120.00" in " ".join(text.split())
    assert "\x1b" not in text
    assert all(len(line) <= 80 for line in text.splitlines() if "See:" not in line)


def test_the_page(project, opened):
    root = a_month(project.path / "runs")
    odd = store(root / "a #1? <b>%41", summary(3, SYNC, hours=100, user="<img src=x>"))
    (odd / "report.html").write_text("<h1>That run</h1>")
    for number in range(30):
        store(root / f"more/{number}", summary(number, user="cy", step_ms=100 + 50 * (number > 9)))
    (project.path / "out").mkdir()
    assert cli.main(["history", str(root), "--html", str(project.path / "out/page.html")]) == 0
    page = opened(file="out/page.html")
    assert page.inner_text("h1").startswith("107 h of 240 h were lost (44%)")
    assert "train.py takes 1.50x as long" in page.inner_text("main")
    links = page.eval_on_selector_all("#runs a", "links => links.map(link => link.href)")
    assert (
        len({path for link in links if (path := Path(unquote(urlparse(link).path))).is_file()})
        == 35
    )
    assert page.locator("#runs li:visible").count() == 25
    page.click("#more")
    assert page.inner_text("#shown") == "35 of 35 shown"
    page.fill("#search", "sync <IMG")
    assert page.locator("#runs li:visible span").all_inner_texts() == ["lost 45.0 h of 100 h"]
    page.click("#runs li:visible a")
    assert page.inner_text("h1") == "That run"
    page.go_back()
