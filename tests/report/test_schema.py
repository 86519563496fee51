"""The published JSON Schema is current, and every kind of summary fits it."""

import json

import pytest
from jsonschema import Draft202012Validator, ValidationError
from support.cluster import Cluster
from support.corpus import CORPUS, entries, needs_the_corpus
from support.jobs import ROOT
from support.schema import schema

from whyidle.pipeline import report_on
from whyidle.render.machine_readable import render_json
from whyidle.report.cost import priced

PUBLISHED = json.loads((ROOT / "docs/summary.schema.json").read_text())
RECORDED = sorted((ROOT / "tests/recorded").iterdir())
validate = Draft202012Validator(PUBLISHED).validate


def summary_of(path):
    return json.loads(render_json(priced(report_on(path), 2.5)))


def fields(of):
    return {
        name: (sorted(its["properties"]), sorted(its.get("required", ())))
        for name, its in of["$defs"].items()
    }


def test_it_is_current():
    Draft202012Validator.check_schema(PUBLISHED)
    assert fields(PUBLISHED) == fields(schema()), "run `make schema`"


@pytest.mark.parametrize("run", RECORDED, ids=lambda run: run.name)
def test_stored_and_fresh_summaries_fit(run):
    validate(json.loads((run / "final_summary.json").read_text()))
    validate(summary := summary_of(run))
    assert summary.keys() == PUBLISHED["$defs"]["Report"]["properties"].keys()
    with pytest.raises(ValidationError):
        validate({**summary, "status": "fine"})


def test_many_nodes_fit(tmp_path):
    Cluster(16).write(lambda node: tmp_path)
    validate(summary_of(tmp_path))


@needs_the_corpus
def test_logs_servers_and_traces_fit():
    for entry in entries("logs/", "traces/resnet50-workers0", "traces/dlrm-8rank-v100/rank0"):
        if "noheader" not in entry["file"]:  # Those need --columns.
            validate(summary_of(CORPUS / entry["file"]))
