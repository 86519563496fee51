"""`whyidle history` on summaries that a script edited, or trimmed to the public fields."""

import json
import random
from types import SimpleNamespace

import pytest
from pytest import approx
from support.jobs import ROOT
from support.past_runs import FIRST_DAY, finding, store, summary

from whyidle import cli
from whyidle.history import collect

RECORDED = (ROOT / "tests/recorded/format-1/final_summary.json").read_text()
STEPS = 36_000


def trimmed(number, step_ms, revision, ranks=1):
    steps = {"count": STEPS, "warmup_count": 0, "time_ms": {"mean": step_ms}}
    return {
        "schema_version": 1,
        "job": {"id": str(number), "started_at": FIRST_DAY.replace(day=number + 1).isoformat()},
        "conditions": {"revision": revision},
        "steps": steps,
        "ranks": [{"rank": rank, "host": None, "steps": steps} for rank in range(ranks)],
        "findings": [{"kind": "INPUT_BOUND", "lost_ms_per_step": step_ms / 4, "speedup": 4 / 3}],
    }


def edited(*fields, **more):
    """A real summary of five seconds, whose stages and rates are left as they were."""
    report = json.loads(RECORDED)
    for name, value in trimmed(*fields, **more).items():
        if name == "findings":
            report[name][0] |= value[0]
        elif name == "steps":
            report[name] |= value | {"time_ms": report[name]["time_ms"] | value["time_ms"]}
        elif name == "job":
            report[name] |= value
        else:
            report[name] = value
    return report


@pytest.fixture
def history(tmp_path, capsys):
    def run(reports):
        for number, report in enumerate(reports):
            store(tmp_path / str(number), report)
        assert cli.main(["history", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("make", [trimmed, edited])
def test_hours_follow_the_steps_and_ranks(history, make):
    found = history([make(0, 100, "a"), make(1, 200, "a", ranks=4)])
    assert (found["runs"], found["hours"], found["lost_hours"]) == approx((2, 9, 2.25))


@pytest.mark.parametrize("make", [trimmed, edited])
@pytest.mark.parametrize(
    ("steps_ms", "commits", "expected"),
    [
        ([100, 140], "ab", ["1"]),
        ([100, 101, 140, 139], "aabb", ["2"]),
        ([100, 101, 99, 140, 139, 141], "abcdef", ["3"]),
        ([100, 101, 140, 139, 100, 99], "aabbcc", ["2"]),
        ([100, 101, 99, 140, 139, 141, 200, 202, 199], "aaabbbccc", ["3", "6"]),
        ([100, 103, 98, 101, 104, 99], "aaabbb", []),
    ],
)
def test_regressions(history, make, steps_ms, commits, expected):
    found = history(map(make, range(len(commits)), steps_ms, commits))
    assert sorted(each["run_id"] for each in found["regressions"]) == expected


@pytest.mark.parametrize("make", [trimmed, edited])
def test_two_causes_add_up_where_the_phases_are_unknown(history, make):
    report = make(0, 100, "a")
    report["findings"] += [finding("RESIDUAL_HEAVY", 10, cause) for cause in ("gc", "logging")]
    report["findings"].append(finding("INPUT_STRAGGLER", 20))
    assert history([report])["lost_hours"] == approx(0.45)


def test_runs_with_no_id_that_only_look_alike_all_count(history):
    reports = [json.loads(RECORDED) for _ in range(4)]
    reports[1]["ranks"].append({**reports[1]["ranks"][0], "rank": 1})
    reports[2]["findings"].append(finding("SYNC_BOUND", 5))
    found = history(reports)
    assert (found["runs"], found["skipped"]["copies"]) == (3, 1)


def test_a_pool_of_processes_gives_the_same_history(history, monkeypatch):
    draw = random.Random(0)
    reports = [
        summary(day, finding("INPUT_BOUND", 20), step_ms=draw.gauss(100 + 50 * (day > 9), 1))
        for day in range(20)
    ]
    alone = history([*reports, reports[0], {"lr": 0.1}])
    assert (alone["runs"], len(alone["regressions"])) == (20, 1)
    monkeypatch.setattr(collect, "BATCH_FOLDERS", 1)
    monkeypatch.setattr("whyidle.readers.pool.ITEMS_PER_PROCESS", 1)
    monkeypatch.setattr("whyidle.readers.pool.sys", SimpleNamespace(modules={}))
    assert history([]) == alone
