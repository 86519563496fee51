"""Runs and summaries that earlier releases stored still open, whole. Never re-record these."""

import json

import pytest
from support.jobs import ROOT

import whyidle

RUNS = sorted((ROOT / "tests/recorded").iterdir())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_stored_run_opens(run):
    stored = json.loads((run / "final_summary.json").read_text())
    assert whyidle.load(run / "final_summary.json").items() >= stored.items()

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
