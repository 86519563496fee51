"""`whyidle history` names the run at which a script got slower, and no other."""

import json
import random

import pytest
from pytest import approx
from support.model_summaries import model_with
from support.past_runs import store, summary

from whyidle import cli


def runs(*stretches, noise=0.01, seed=0):
    """Each stretch is a number of runs, their step in ms, and their other fields."""
    draw = random.Random(seed)
    rows = [(step_ms, fields) for count, step_ms, fields in stretches for _ in range(count)]
    return [
        summary(number, step_ms=step_ms * draw.lognormvariate(0, noise), **fields)
        for number, (step_ms, fields) in enumerate(rows)
    ]


@pytest.fixture
def regressions(tmp_path, capsys):
    def find(reports, *words):
        for number, report in enumerate(reports):
            store(tmp_path / f"{len(reports) - number}", report)  # Names say nothing of order.
        assert cli.main(["history", str(tmp_path), "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)["regressions"]

    return find


def days(found):
    return sorted(int(each["run_id"].rpartition("-")[2]) for each in found)


A, B, C = ({"revision": name} for name in "abc")


def test_it_names_the_run_the_revision_and_the_change(regressions, capsys):
    workers = {"loader.workers": "4"}
    reports = runs((6, 100, A | workers), (4, 100, B | workers), (5, 130, C | {"env.X": "1"}))
    (found,) = regressions(reports)
    assert (days([found]), found["revision"], found["previous_revision"]) == ([10], "c", "b")
    assert found["speedup"] == approx(1 / 1.3, rel=0.02)
    assert {each["name"]: (each["before"], each["after"]) for each in found["changes"]} == {
        "revision": ("b", "c"),
        "loader.workers": ("4", None),
        "env.X": (None, "1"),
    }
    cli.main(["compare", "--json", *found["before"], "--vs", *found["after"]])
    comparison = json.loads(capsys.readouterr().out)
    assert (comparison["verdict"], comparison["speedup"]) == ("REGRESSION", found["speedup"])
    assert days(regressions(reports, "--since", "2026-03-11T00:00Z")) == [10]
    assert regressions(reports, "--since", "2026-03-13") == []


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        ([(1, 100, A), (1, 150, B)], [1]),
        ([(1, 100, {}), (1, 150, {})], [1]),
        ([(1, 100, A), (1, 110, B)], []),
        ([(2, 100, A), (1, 200, B)], [2]),
        ([(1, 100, A), (4, 150, B)], [1]),
        ([(3, 100, A), (3, 110, B)], [3]),
        ([(9, 100, A), (1, 150, B)], [9]),
        ([(9, 100, A), (1, 150, A)], []),
        ([(9, 100, A), (4, 150, A)], [9]),
        ([(9, 100, A), (9, 108, A)], []),
        ([(5, 100, A), (1, 200, A), (5, 100, B)], []),
        ([(5, 100, A), (1, 50, A), (5, 100, B)], []),
        ([(5, 100, A), (1, 200, A), (5, 100, A), (4, 150, B)], [11]),
        ([(4, 100, A), (4, 130, B), (4, 170, C)], [4, 8]),
        ([(4, 100, A), (2, 150, B), (4, 100, C)], [4]),
        ([(4, 150, A), (4, 100, B), (4, 150, C)], [8]),
        ([(5, 150, A), (5, 100, B)], []),
        ([(1, 100 * 1.01**number, {"revision": str(number)}) for number in range(60)], []),
        ([(5, 100, A), (5, 300, B | {"batch_size": "64"})], []),
        ([(5, 100, A), (5, 300, B | {"ranks": 2})], []),
        ([(5, 100, A | {"gpu": "H100"}), (5, 300, B | {"gpu": "T4"})], []),
        ([(5, 100, A), (5, 300, B | {"user": "bo"})], []),
        ([(5, 100, A), (5, 300, B | {"script": "other.py"})], []),
        ([(4, 100, A), (1, 100, A | {"user": "bo"}), (5, 300, B | {"user": "bo"})], [5]),
        ([(1, 100, A), (1, 300, A | {"gpu": "T4"})] * 4 + [(3, 130, B)], [8]),
    ],
)
def test_which_runs_are_named(regressions, stretches, expected):
    assert days(regressions(runs(*stretches))) == expected


@pytest.mark.parametrize(
    "steps_ms",
    [
        [100, 100, 101, 103, 103, 108, 110, 109, 110, 112],  # It wanders.
        [140, 100, 101, 100, 99, 141, 140, 139, 100, 140],  # It has two speeds.
        [100, 101, 100, 140, 141, 139, 100, 101, 100, 140],
    ],
)
def test_a_short_noisy_series_names_no_commit(regressions, steps_ms):
    stretches = [(1, ms, {"revision": str(number)}) for number, ms in enumerate(steps_ms)]
    assert regressions(runs(*stretches, noise=0)) == []


def test_one_that_was_fixed_says_so(regressions):
    (found,) = regressions(runs((40, 100, A), (4, 150, B), (40, 100, C)))
    assert (days([found]), found["has_recovered"]) == ([40], True)


@pytest.mark.parametrize("fault", ["failed", "NaN", "other losses"])
def test_what_compare_doubts_is_not_named(regressions, fault):
    reports = runs((4, 100, A), (4, 150, B))
    for report in reports:
        report["progress"].update(loss_passes=list(range(9)), losses=[1.0] * 9)
    for report in reports[4:]:
        if fault == "failed":
            report["status"] = "failed"
        else:
            report["progress"]["losses"] = [{"NaN": None, "other losses": 2.0}[fault]] * 9
    assert regressions(reports) == []


@pytest.mark.parametrize(("later", "expected"), [(A, []), (B, [4])])
def test_a_larger_model_counts_only_if_a_commit_made_it(regressions, later, expected):
    reports = runs((4, 100, A), (4, 200, later))
    for number, report in enumerate(reports):
        report["model"] = model_with(parameters=1000 * (1 + number // 4))
    found = regressions(reports)
    assert days(found) == expected
    assert all(each["changes"][-1]["name"] == "parameters" for each in found)


def test_a_long_noisy_history_has_only_its_real_one(regressions):
    draw = random.Random(1)
    steps_ms = [draw.choices((100, 160), (19, 1))[0] * (1 + 0.3 * (i >= 200)) for i in range(300)]
    stretches = [(1, ms, {"revision": str(i // 4)}) for i, ms in enumerate(steps_ms)]
    assert days(regressions(runs(*stretches, noise=0.03))) == [200]
