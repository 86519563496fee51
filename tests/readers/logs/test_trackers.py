"""System metrics of W&B and MLflow: a real MLflow store, and each shape that they are saved in."""

import csv
import io
import json
import os
import sys

import pytest
from support.log_files import fix_of, gap_ids, means, report, said

from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on

# Two GPUs, four times: utilization and watts.
POLLS = [((20, 100), (90, 250)), ((40, 120), (100, 270))] * 2
MEANS = [(4, 30, 110), (4, 95, 260)]
START_S = 1_772_359_200
GIB = 1 << 30


def event(at, poll):
    row = {"_runtime": 15 * at, "_timestamp": START_S + 15 * at, "system.cpu": 99.0}
    for gpu, (util, watts) in enumerate(poll):
        for copy in ("", "process."):
            name = f"system.gpu.{copy}{gpu}"
            row |= {f"{name}.gpu": util, f"{name}.memory": 7, f"{name}.powerWatts": watts}
            row |= {f"{name}.powerPercent": watts / 4, f"{name}.memoryAllocated": 25.0}
            row[f"{name}.memoryAllocatedBytes"] = 10 * GIB
    return row


def table(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: 0 for row in rows for name in row}), quoting=1)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def chart(*metrics, runs=("warm - up-3",)):
    """Return what W&B's "Download CSV" gives. Its runs have no times in common."""
    rows = []
    for number, run in enumerate(runs):
        for row in EVENTS:
            cells = {"Relative Time (Process)": row["_runtime"] + number / 10}
            for name in (f"gpu.{gpu}.{metric}" for gpu in (0, 1) for metric in metrics):
                heading = f"{run} - system/{name}"
                cells[heading] = row[f"system.{name}"] / (number + 1)
                cells |= {f"{heading}__MIN": 0, f"{heading}__MAX": 100}
            rows.append(cells)
    return table(sorted(rows, key=lambda cells: cells["Relative Time (Process)"]))


EVENTS = [event(at, poll) for at, poll in enumerate(POLLS)]
# Since 0.18, the host's readings come in rows of their own.
SPARSE = [
    each for row in EVENTS for each in (row, {"_timestamp": row["_timestamp"] + 1, "system.cpu": 5})
]
POINTS = [
    {"key": f"system/gpu_{gpu}_{name}", "value": poll[gpu][which], "step": at}
    | {"timestamp": 1000 * (START_S + 15 * at)}
    for gpu in (0, 1)
    for which, name in enumerate(("utilization_percentage", "power_usage_watts"))
    for at, poll in enumerate(POLLS)
]
FORMS = {
    "wandb-events.jsonl": "".join(json.dumps(row) + "\n" for row in SPARSE),
    "history as records": json.dumps(SPARSE, indent=2),
    "history as pandas' columns": json.dumps(
        {name: dict(enumerate(row[name] for row in EVENTS)) for name in EVENTS[0]}
    ),
    "history beside a summary": json.dumps({"summary": EVENTS[0], "system": EVENTS}),
    "history as CSV": table([{"": number, **row} for number, row in enumerate(SPARSE)]),
    "history with thousands, in a fence": "```\n"
    + table(EVENTS).replace(str(10 * GIB), f"{10 * GIB:,}")
    + "```\n",
    "only the process's copies": table(
        [{key: row[key] for key in row if "process" in key or key[0] == "_"} for row in EVENTS]
    ),
    "a chart": chart("gpu", "powerWatts"),
    "a chart, from a spreadsheet": "GPUs\n" + chart("gpu", "powerWatts").replace(",", ";"),
    "MLflow's chart": table(
        [
            {"Run": "a", "Run ID": "9f", "metric": row["key"]}
            | {name: row[name] for name in ("step", "timestamp", "value")}
            for row in POINTS
        ]
    ),
    "MLflow's metric page": table([{"run_id": "9f", **row} for row in POINTS]),
    "MLflow's API": json.dumps({"metrics": POINTS}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_readings(tmp_path, form):
    summary = report(tmp_path, FORMS[form])
    assert means(summary) == MEANS
    assert summary["stages_s"]["total"] == 60
    assert said(summary) == ["MODERATE_GPU_UTILIZATION"]
    assert gap_ids(summary) == ["steps_and_lines"]
    assert summary["host"] is None  # W&B's `cpu` is one process's, and not the machine's.


@pytest.mark.parametrize("form", ["wandb-events.jsonl", "history with thousands, in a fence"])
def test_totals_and_limits_follow_from_percentages(tmp_path, form):
    gpu = report(tmp_path, FORMS[form])["gpus"][0]
    assert (gpu["memory_used_bytes_max"], gpu["memory_total_bytes"]) == (10 * GIB, 40 * GIB)
    assert gpu["power_limit_w"] == 400


def test_charts_of_one_run_in_a_file_each_are_one_log(tmp_path):
    assert means(report(tmp_path, chart("gpu"), chart("powerWatts"))) == MEANS


def test_a_chart_without_utilization_says_which_to_export(tmp_path):
    summary = report(tmp_path, chart("powerWatts"))
    assert said(summary) == ["INCOMPLETE_DATA"]
    assert "system/gpu.0.gpu" in fix_of(summary)


HALVED = [{**row, "system.gpu.0.gpu": row["system.gpu.0.gpu"] / 2} for row in EVENTS]


@pytest.mark.parametrize(
    "texts",
    [
        [chart("gpu", runs=("a", "b"))],
        [chart("gpu", runs=("a", "b")).replace('"b - ', '"a - ')],
        [table([{"run": "a", **row} for row in EVENTS] + [{"run": "b", **row} for row in HALVED])],
        [json.dumps({"a": EVENTS, "b": HALVED})],
        [table(EVENTS), table(HALVED)],
    ],
    ids=["chart", "same name", "run column", "by key", "two files"],
)
def test_runs_are_never_one_gpu(tmp_path, texts):
    summary = report(tmp_path, *texts)
    firsts = [gpu for gpu in summary["gpus"] if gpu["index"] == 0]
    assert [(gpu["samples"], gpu["util_pct_mean"]) for gpu in firsts] == [(4, 30), (4, 15)]
    assert len({gpu["host"] for gpu in firsts}) == 2
    assert "several_runs" in gap_ids(summary)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table(EVENTS + HALVED), "several runs in a row"),
        (json.dumps(EVENTS[-1]), "not a time series"),
        (table([{"Name": f"run-{n}", **row} for n, row in enumerate(EVENTS)]), "not a time series"),
        (table([{"Name": "a", "State": "finished", **row} for row in EVENTS]), "not a time series"),
        (table([{"model": n, "system.gpu.0.gpu": n} for n in range(5)]), "each row may be a run"),
        (table([{"_runtime": n, "system.cpu": n} for n in range(5)]), "none of a GPU"),
        (json.dumps(EVENTS, indent=2)[:-30], "JSON that is damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_run_s_time_series_is_refused(tmp_path, text, cause):
    with pytest.raises(UnreadableError, match=cause):
        report(tmp_path, text)


def test_the_gpus_that_the_process_was_not_on_are_noted(tmp_path):
    rows = [{key: row[key] for key in row if "process.1" not in key} for row in EVENTS]
    assert "which_gpu" in gap_ids(report(tmp_path, table(rows)))


def test_processes_that_log_to_one_run_all_count_and_are_noted(tmp_path):
    rows = [row for pair in zip(EVENTS, HALVED, strict=True) for row in pair]
    summary = report(tmp_path, table(rows))
    assert means(summary)[0] == (8, 22.5, 110)
    assert "gpu_of_row" in gap_ids(summary)


def test_sparse_samples_show_bursts_only_if_they_last(tmp_path):
    def findings(utils_pct):
        rows = [{"_runtime": 15 * at, "system.gpu.0.gpu": pct} for at, pct in enumerate(utils_pct)]
        return said(report(tmp_path, table(rows)))

    assert findings([100, 0, 100, 100, 0, 0] * 10) == ["MODERATE_GPU_UTILIZATION"]
    assert "BURSTY_GPU" in findings(([100] * 8 + [0] * 6) * 5)


def test_a_job_s_log_that_mentions_a_metric_is_still_a_log(tmp_path):
    text = "wandb: system/gpu.0.gpu 97\n" + "index, utilization.gpu [%]\n" + "0, 40 %\n" * 3
    assert means(report(tmp_path, text)) == [(3, 40, None)]


@pytest.mark.cold
def test_a_real_mlflow_store(project, nvml):
    """MLflow's own monitor reads the stand-in driver, and its own store writes the files."""
    project.write(
        """
        import os, time, mlflow
        mlflow.set_tracking_uri(f"file://{os.getcwd()}/mlruns")
        mlflow.set_system_metrics_sampling_interval(0.05)
        name = "system/gpu_1_utilization_percentage"
        with mlflow.start_run(log_system_metrics=True) as run:
            history = []
            while len(history) < 5:
                time.sleep(0.1)
                history = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
        open("history.txt", "w").write(repr(history))
        """
    )
    env = {**nvml, "NVML_UTIL": "90,10", "MLFLOW_ALLOW_FILE_STORE": "true"}
    result = project.call(sys.executable, "train.py", env=env)
    assert result.returncode == 0, result.stderr
    (system,) = project.path.glob("mlruns/*/*/metrics/system")
    for paths in ([system], [system.parent], [system.parent.parent], list(system.iterdir())):
        summary = report_on(*paths)
        assert [gpu["util_pct_mean"] for gpu in summary["gpus"]] == [90, 10]
        gpu = summary["gpus"][0]
        assert gpu["memory_used_bytes_max"] == pytest.approx(20 * GIB, rel=1e-5)
        assert gpu["memory_total_bytes"] == pytest.approx(80 * GIB, rel=0.01)
        assert (gpu["power_w_mean"], gpu["power_limit_w"]) == pytest.approx((550, 700), rel=0.01)
        ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        assert 0 < summary["host"]["ram_used_bytes_max"] < ram_bytes
        assert gap_ids(summary) == ["steps_and_lines"]
    (gpu,) = report_on(project.path / "history.txt")["gpus"]
    assert (gpu["index"], gpu["util_pct_mean"]) == (1, 10)
