"""Odd files are read, or refused for a named limit, at a cost that grows with their size."""

import cProfile
import json
import pickle
import pstats
import re
import tracemalloc
from datetime import datetime, timedelta

import pytest

from whyidle.cli import main
from whyidle.model.log import Layout
from whyidle.readers import json_values, stream, tables
from whyidle.readers.formats import read_file
from whyidle.readers.logs import batches, limits
from whyidle.readers.trackers import records
from whyidle.readers.trackers.logs import logs_of

CSV = "timestamp, index, utilization.gpu [%], memory.used [MiB]\n"
NSYS = "Time (%),Total Time (ns),Num Calls,Avg (ns),Name\n"
RUNNING = "vllm:num_requests_running"
TIME_OUT = (
    "[rank0]:[Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, Timeout(ms)=600000)\n"
)


def lines(make, count):
    return "".join(map(make, range(count)))


def readings(first_s, util_pct=50):
    start = datetime(2024, 1, 1) + timedelta(seconds=first_s)
    times = (start + timedelta(seconds=each) for each in range(5))
    return CSV + "".join(f"{time:%Y/%m/%d %H:%M:%S}, 0, {util_pct} %, 900 MiB\n" for time in times)


def notebook(text, metadata="{}"):
    cell = {"cell_type": "code", "outputs": [{"output_type": "stream", "text": text}]}
    return f'{{"cells": [{json.dumps(cell)}], "metadata": {metadata}}}'


def saved(folder, *texts):
    folder.mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        (folder / f"{number}").write_text(text)
    return folder


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(json_values, "MAX_CONTAINERS", 100)
    monkeypatch.setattr(json_values, "MAX_VALUES", 1000)
    monkeypatch.setattr(records, "MAX_CONTAINERS", 100)
    monkeypatch.setattr(tables, "MOST_ROWS", 100)
    monkeypatch.setattr(batches, "MAX_GPUS", 100)
    monkeypatch.setattr(limits, "LOG", limits.LOG._replace(line_count=9000))
    monkeypatch.setattr(limits, "METRICS", limits.METRICS._replace(line_count=9000))


REFUSED = {
    "100 objects for a notebook": notebook(readings(0), "[" + "[]," * 200 + "1]"),
    "200 levels of nesting for a notebook": notebook(readings(0), "[" * 300),
    "200 levels of nesting for a summary": '{"schema_version": ' + "[" * 300,
    "1,000 times its size": "\x1b[2J"
    + lines(lambda row: f"\x1b[{row + 1};999Hx", 400)
    + "\x1b[1;1Hx" * 20,
    "9,000 lines for a log": readings(0) + "1%\r" * 10_000,
    "9,000 lines for a server's metrics": f"{RUNNING} 1" + "\n" * 10_000,
    "4,096 characters": f'{RUNNING}{{model_name="{"a" * 5000}"}} 1\n',
    "10,000 results": '{"output_throughput": 1}' + " 1" * 10_000,
    "100 rows for a profiler": lines(lambda n: f"n{n}: {NSYS}n{n}: 1.0,9,1,9,cudaFree\n", 60),
    "100 rows for JSON": json.dumps({"system.gpu.0.gpu": [1] * 200}),
    "100 GPUs": lines(lambda n: f'{{"run": "r{n // 2}", "system.gpu.0.gpu": 1}}\n', 300),
}


@pytest.mark.parametrize("limit", REFUSED)
def test_a_refusal_names_the_file_and_its_limit(tmp_path, capsys, low_limits, limit):
    path = saved(tmp_path, REFUSED[limit]) / "0"
    assert main(["report", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"whyidle: {path}: ")
    assert f"over the limit of {limit}" in line


@pytest.mark.parametrize("chunk_bytes", [101, 102, 103])
def test_what_stands_in_a_string_is_within_the_limits_of_json(
    tmp_path, monkeypatch, low_limits, chunk_bytes
):
    monkeypatch.setattr(stream, "CHUNK_BYTES", chunk_bytes)
    text = notebook(['[{,"\\' * 2000, "\\", "\n", readings(0)])
    (gpu,) = read_file(saved(tmp_path, text) / "0", Layout(), None).log.gpus
    assert list(gpu.series.column("util_pct")) == [50] * 5


@pytest.mark.parametrize(
    "text",
    [
        f"{NSYS}1.0,10,1,10.{' ' * 400}0,cudaFree\n",
        f"{TIME_OUT}Stack trace of the failed collective:\n#{'1' * 5000} f from a.py:1\n",
    ],
    ids=["nsys", "watchdog"],
)
def test_an_enormous_number_does_not_end_the_report(tmp_path, text):
    assert main(["report", str(saved(tmp_path, text))]) == 0


def count_of_calls(folder):
    profile = cProfile.Profile()
    assert profile.runcall(main, ["report", str(folder)]) == 0
    return pstats.Stats(profile).total_calls


MANY = {
    "hours": lambda n: [readings(5 * each) for each in range(n)],
    "nodes": lambda n: [readings(0, each) for each in range(n)],
    "alike nodes": lambda n: [readings(0)] * n,
    "two tools": lambda n: [readings(0), "# gpu pwr sm mem\n" + "0 9 1 1\n" * 5] * (n // 2),
}


@pytest.mark.parametrize(
    ("kind", "most_ratio"),
    [
        ("alike nodes", 1.1),
        pytest.param("hours", 1.01, marks=pytest.mark.slow),
        pytest.param("nodes", 1.03, marks=pytest.mark.slow),
        pytest.param("two tools", 1.03, marks=pytest.mark.slow),
    ],
)
def test_the_work_on_many_logs_grows_with_their_number(tmp_path, kind, most_ratio):
    re.purge()  # A full cache would compile patterns again.
    count_of_calls(saved(tmp_path / "imports", *MANY[kind](2)))
    few, some, many = (
        count_of_calls(saved(tmp_path / f"{n}", *MANY[kind](n))) for n in (2, 22, 42)
    )
    assert many - some < most_ratio * (some - few)


def test_logs_in_any_order_are_one_card_unless_they_overlap(tmp_path, capsys):
    texts = [readings(first_s, first_s) for first_s in (20, 0, 40, 4, 18, 22, 60)]
    assert main(["report", str(saved(tmp_path, *texts)), "--json"]) == 0
    assert [gpu["host"] for gpu in json.loads(capsys.readouterr().out)["gpus"]] == ["0", "4"]


def test_cores_that_were_read_at_different_times_take_no_row_each(tmp_path):
    rows = lines(lambda n: f"system.cpu.{n // 2}.cpu_percent,{1_700_000_000 + n},1\n", 2000)
    export = read_file(saved(tmp_path, f"key,timestamp,value\n{rows}") / "0", Layout(), None)
    tracemalloc.start()
    logs_of([export])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 8 * 2000 * 1000 / 2


def test_dumps_share_their_list_of_ranks(tmp_path):
    dump = {"entries": [], "pg_config": {"0": {"ranks": str(list(range(1000)))}}}
    (tmp_path / "dump").write_bytes(pickle.dumps(dump))
    first, second = (read_file(tmp_path / "dump", Layout(), None) for _ in range(2))
    assert first.members["0"] is second.members["0"]
