"""Large traces read the same on any number of cores, and those past a limit get one line."""

import contextlib
import gzip
import json
import os
import sqlite3
from unittest import mock

import pytest
from support.cores import with_a_quota_of
from support.fuzz import ODD_VALUES, damaged, fuzz
from support.traces import Job, input_bound

from whyidle.analysis.traces import measure
from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on
from whyidle.readers.traces import json_stream

TEXT = input_bound(steps=3).text()
KERNEL = '{"ph":"X","cat":"kernel","name":"k%d","pid":0,"tid":7,"ts":%d,"dur":1}'


@contextlib.contextmanager
def in_a_pool():
    """As in the command, where torch is not imported, on a file of many pieces."""
    with with_a_quota_of(2), mock.patch("whyidle.readers.stream.CHUNK_BYTES", 2000):
        yield


FORMS = {
    "plain": TEXT,
    "objects in arguments": TEXT.replace('"device"', '"x": [{"a": 1}, {"b": 2}], "device"'),
    "damage": TEXT.replace('"dur": 1800,', '"dur": 18"00,', 3),
    "flows": TEXT.replace('"ph": "X",', '"ph": "f", "id": 1}, {"ph": "?"}, {"ph": "X",'),
    "header last": json.dumps(
        {"traceEvents": None, "x": [{"ph": "X", "cat": "kernel", "ts": 1}] * 200} | json.loads(TEXT)
    ),
    "cut short": TEXT[:-9000],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pool_reads_what_one_process_reads(tmp_path, form):
    path = tmp_path / "trace.json"
    path.write_text(FORMS[form])
    alone = report_on(path)
    with in_a_pool(), mock.patch.object(json_stream, "read_batch", wraps=json_stream.read_batch):
        assert report_on(path) == alone
        if form == "plain":  # The pool read all but the first few pieces and the last.
            assert json_stream.read_batch.call_count == json_stream.PIECES_BEFORE_A_POOL + 1
    whole_count = FORMS[form].count('"device": 0\n   }\n  }')
    assert alone["trace"]["kernels"] == {"damage": 87, "cut short": whole_count}.get(form, 90)


def test_many_ranks_are_measured_side_by_side(tmp_path):
    for rank in range(4):
        input_bound(steps=2, rank=rank, world_size=5).save(tmp_path / f"rank{rank}.json")
    (tmp_path / "rank4.json").write_text(TEXT[:150])
    (tmp_path / "config.json").write_text('{"lr": 3}')
    alone = report_on(tmp_path)
    with in_a_pool(), mock.patch.object(measure, "measure_trace", wraps=measure.measure_trace):
        assert report_on(tmp_path) == alone
        assert measure.measure_trace.call_count == 0  # In this process.
    assert len(alone["trace"]["devices"]) == 4
    assert "2 unread files" in [gap["what"] for gap in alone["not_measured"]]


def _die(*_):
    os._exit(1)


def test_a_pool_that_is_killed_costs_only_time(tmp_path):
    path = input_bound(steps=3).save(tmp_path / "trace.json")
    with in_a_pool(), mock.patch.object(json_stream, "_read_slot", _die):
        assert report_on(path)["trace"]["kernels"] == 90


def kernels(count):
    return "[" + ",".join(KERNEL % (number, number + 1) for number in range(count)) + "]"


def refusal(path):
    with pytest.raises(UnreadableError) as raised:
        report_on(path)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("MOST_EVENTS", 99, "limit of 99 events"), ("MOST_TEXT_BYTES", 999, "names, stacks and")],
)
def test_each_reader_refuses_past_a_limit(tmp_path, limit, value, words):
    job = input_bound()
    with mock.patch(f"whyidle.readers.traces.limits.{limit}", value):
        assert words in refusal(job.save(tmp_path / "trace.json"))
        assert words in refusal(job.save_as_nsys(tmp_path / "export"))


def test_far_too_many_events_are_refused_before_the_limit_is_reached(tmp_path):
    path = tmp_path / "trace.json.gz"
    path.write_bytes(gzip.compress(kernels(10_000).encode(), 0))
    shares = []
    with (
        mock.patch("whyidle.readers.traces.limits.MOST_EVENTS", 4000),
        mock.patch("whyidle.readers.stream.CHUNK_BYTES", 4096),
        pytest.raises(UnreadableError, match="limit of 4,000 events"),
    ):
        report_on(path, progress=lambda _, share: shares.append(share))
    assert max(shares, default=0) < 0.2
    path.write_text(kernels(300))
    with mock.patch("whyidle.readers.traces.limits.MOST_EVENTS", 300):
        assert report_on(path)["trace"]["kernels"] == 300


@pytest.mark.parametrize("junk", ["1 ", '{"a":x},'])
def test_a_trace_that_is_mostly_damage_is_refused(tmp_path, junk):
    path = tmp_path / "trace.json"
    path.write_text('{"traceEvents": [' + junk * 500 + kernels(2)[1:] + "}")
    with (
        mock.patch("whyidle.readers.traces.events.MOST_DAMAGED_EVENTS", 100),
        mock.patch("whyidle.readers.traces.events.NESTED_EVENT_CHARS", 50),
    ):
        assert "damaged events, and few intact" in refusal(path)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(b'{"traceEvents":[' + b" " * (6 << 20)), "200 times its size"),
        (gzip.compress(b"SQLite format 3\0" + bytes(6 << 20)), "200 times its size"),
        (b'{"traceEvents":[{"args":' + b"[" * 9000 + b"]" * 9000 + b"}]}", "200 levels"),
        (b'{"traceEvents":[{"name":"' + b"x" * (34 << 20) + b'"}]}', "32 MiB for one event"),
    ],
    ids=["spaces", "zeros", "deep", "long"],
)
def test_files_of_hostile_size(tmp_path, data, words):
    (tmp_path / "trace").write_bytes(data)
    assert words in refusal(tmp_path / "trace")


def changed_export(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_an_export_with_too_many_processes_or_a_long_name(tmp_path):
    path = input_bound().save_as_nsys(tmp_path / "export")
    changed_export(path, "UPDATE StringIds SET value = hex(zeroblob(99999)) || 'nccl' WHERE id = 1")
    assert report_on(path)["trace"]["kernels"] == 120
    changed_export(path, "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET globalPid = rowid << 24")
    with mock.patch("whyidle.readers.traces.nsys.MOST_PROCESSES", 100):
        assert "limit of 100 processes" in refusal(path)


def a_job_with_everything():
    job = Job(rank=0, world_size=2)
    job.header["distributedInfo"]["pg_config"] = [{"pg_name": "0", "ranks": [0, 1]}]
    message = {"Collective name": "allreduce", "In msg nelems": 99, "dtype": "Float"}
    for _ in job.steps(3):
        job.load(2000)
        job.copy("HtoD (Pageable -> Device)", 50, 4096, blocks=True)
        with job.python("train.py(7): main"), job.python("nn.Module: Linear_0"):
            with job.operator("aten::mm", [64, 32], [32, 16], number=4):
                job.launch(300)
            values = ["", "", "", "[1, 1]", "[0, 0]", "[1, 1]", "False", "[0, 0]", "1"]
            shapes = [2, 3, 8, 8], [4, 3, 3, 3], *[[]] * 7
            with job.operator("aten::convolution", *shapes, values=values):
                job.launch(200, "implicit_convolve_sgemm")
        with job.operator("MmBackward0", [64, 16], number=4, made_by=1):
            job.launch(500)
        with job.inside("record_param_comms", **message, **{"Process Group Name": "0"}):
            job.launch(400, "ncclDevKernel_AllReduce")
        with job.inside("Optimizer.step#SGD.step", "user_annotation"):
            job.item()
    return job


def with_odd_fields(data, rng):
    """Give one field an odd value in a few events, or in all that have it."""
    whole = json.loads(data)
    holders = [whole["distributedInfo"], *whole["deviceProperties"]]
    for event in whole["traceEvents"]:
        holders += [event, event["args"]]
    key = rng.choice(sorted({key for holder in holders for key in holder}))
    odd = rng.choice((*ODD_VALUES, 9e16, 2**62, [[2**31, 2**31]] * 2, [[0, 0]] * 9))
    share = rng.choice((0.2, 1))
    for holder in holders:
        if key in holder and rng.random() < share:
            holder[key] = odd
    return json.dumps(whole).encode()


@pytest.mark.parametrize("damage", [damaged, with_odd_fields])
def test_fuzzed_traces(tmp_path, damage):
    fuzz(a_job_with_everything().save(tmp_path / "trace.json"), 15, damage)


def test_fuzzed_exports(tmp_path):
    path = a_job_with_everything().save_as_nsys(tmp_path / "export")
    odd = ("NULL", "-1", "0", "1 << 62", "1e300", "0.5", "'x'", "x'ff'", "-9223372036854775807")

    def with_odd_cells(data, rng):
        path.write_bytes(data)
        with contextlib.closing(sqlite3.connect(path)) as database:
            columns = database.execute(
                "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
            ).fetchall()
        table, column = rng.choice(columns)
        rows = f"rowid % {rng.choice((1, 3))} = 0"
        changed_export(path, f'UPDATE {table} SET "{column}" = {rng.choice(odd)} WHERE {rows}')
        return path.read_bytes()

    def with_odd_bytes(data, rng):
        edited = bytearray(data)
        for at in rng.sample([at for at, byte in enumerate(data) if byte], 3):
            edited[at] = rng.randrange(256)
        return bytes(edited)

    fuzz(path, 10, with_odd_cells)
    fuzz(path, 10, with_odd_bytes)


def test_untimed_kernels_are_dropped_though_they_fill_a_piece(tmp_path):
    trace = json.loads(TEXT)
    events = [each | {"ts": each["ts"] + 1e12} for each in trace["traceEvents"] if "ts" in each]
    untimed = [json.loads(KERNEL % (0, 0))] * 100
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(trace | {"traceEvents": untimed + events + untimed}))
    at_once = report_on(path)
    assert "200 damaged events" in [gap["what"] for gap in at_once["not_measured"]]
    with mock.patch("whyidle.readers.stream.CHUNK_BYTES", 2000):
        assert report_on(path) == at_once
