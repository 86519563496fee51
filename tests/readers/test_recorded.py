"""Runs and summaries that earlier releases stored still open, whole. Never re-record these."""

import json

import pytest
from support.jobs import ROOT

import whyidle
from whyidle.model.summary import Report

RUNS = sorted((ROOT / "tests/recorded").iterdir())


def without_added_fields(opened, stored):
    if isinstance(stored, dict):
        return {name: without_added_fields(opened[name], stored[name]) for name in stored}
    if isinstance(stored, list):
        return [without_added_fields(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_stored_run_opens(run):
    stored = json.loads((run / "final_summary.json").read_text())
    opened = whyidle.load(run / "final_summary.json")
    assert without_added_fields(opened, stored) == stored
    assert opened.keys() == Report.__annotations__.keys()

    rebuilt = whyidle.load(run)
    assert rebuilt["status"] == stored["status"]
    for field in ("kind", "where"):
        assert rebuilt["verdict"][field] == stored["verdict"][field]
    if "loader" in stored:
        assert rebuilt["loader"]["batch_ms"] == pytest.approx(stored["loader"]["batch_ms"])
    for field in ("count", "clock", "time_ms", "phases_ms", "spans_ms", "samples_per_s"):
        assert rebuilt["steps"][field] == pytest.approx(stored["steps"][field])
    for before, after in zip(
        [*stored["gpus"], stored["host"]], [*rebuilt["gpus"], rebuilt["host"]], strict=True
    ):
        assert {name: after[name] for name in before} == pytest.approx(before)
