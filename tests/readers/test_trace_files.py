"""A trace reads the same however it was saved, and a bad one gets one line."""

import contextlib
import gzip
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.traces import input_bound

import whyidle
from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on

JOB = input_bound(steps=2)
TEXT = JOB.text()
OLD_CATEGORIES = {"kernel": "Kernel", "cuda_runtime": "Runtime"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"

    def read(data, chunk_bytes=1 << 20):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        with mock.patch("whyidle.readers.stream.CHUNK_BYTES", chunk_bytes):
            summary = whyidle.load(path)
        json.dumps(summary, allow_nan=False)
        assert repr(summary).startswith("whyidle: trace is ")
        return summary

    return read


def changed(change):
    return json.dumps({**JOB.header, "traceEvents": [{**e, **change(e)} for e in JOB.events]})


def oldest(event):
    category = OLD_CATEGORIES.get(event["cat"], "Operator")
    return {"cat": category, "tid": str(event["tid"]), "ts": event["ts"] + 1.6e15}


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "utf-16": TEXT.encode("utf-16"),
    "a BOM and CRLF": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "header last": json.dumps({"traceEvents": JOB.events, **JOB.header, "x": [{"a": 1}, {"b": 2}]}),
    "sorted keys": json.dumps(json.loads(TEXT), sort_keys=True, separators=(",", ":")),
    "reversed": json.dumps({**JOB.header, "traceEvents": JOB.events[::-1]}),
    "oldest": changed(oldest),
    "times as text": changed(lambda event: {"ts": str(event["ts"])}),
    "objects in arguments": changed(
        lambda e: {"args": {"x": [{"a": '}, {"'}, {"b": 2}], **e["args"]}}
    ),
    "inf": TEXT.replace('"device": 0', '"blocks per SM": inf, "device": 0'),
    "stray bytes": TEXT.encode().replace(b'"device": 0', b'"x": "\xff\t", "device": 0'),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("chunk_bytes", [700, 1 << 20])
def test_every_form_reads_alike(read, form, chunk_bytes):
    assert read(FORMS[form], chunk_bytes) == read(TEXT)


def test_a_bare_array_and_a_pipe(read, project):
    assert read(json.dumps(JOB.events))["steps"] == read(TEXT)["steps"]
    result = project.whyidle("report", "/dev/stdin", input=TEXT)
    assert "INPUT-BOUND" in result.stdout


def test_a_truncated_trace_gives_what_it_holds(read, project):
    whole = input_bound(steps=8).text()
    cut = whole[: len(whole) * 7 // 10]
    for data in (cut.encode(), gzip.compress(cut.encode())[:-8]):
        (project.path / "trace").write_bytes(data)
        result = project.whyidle("report", "trace", "--json")
        assert (result.returncode, result.stderr.count("truncated")) == (0, 1)
        summary = json.loads(result.stdout)
        assert summary["trace"]["kernels"] == cut.count('"device": 0\n   }\n  }')
        assert summary["verdict"]["kind"] == "INPUT_BOUND"


def test_a_damaged_event_costs_only_itself(read):
    summary = read(
        TEXT.replace('"cat": "kernel",', '"cat": "ker', 1).replace('"dur": 900', '"dur": -9', 2)
    )
    assert summary["trace"]["kernels"] == 60 - 2
    assert "2 damaged events" in [gap["what"] for gap in summary["not_measured"]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"name": "a package"}', "neither a profiler trace"),
        (b'[{"ph": "X", "cat": "blink", "ts": 1, "dur": 2}]', "none of the PyTorch"),
        (b'{"traceEvents": [{"ph": "X", "ca', "cut short"),
        (b"\x1f\x8b" + bytes(range(99)), "damaged gzip"),
        (b"SQLite format 3\0" + b"\1" * 4000, "damaged SQLite"),
        (b"PK\3\4", "zip"),
        (b'{"traceEvents": [' + b" " * (40 << 20), "limit of 32 MiB"),
        (b'{"traceEvents": [{"args": ' + b'{"a":' * 100_000, "nested"),
    ],
    ids=range(8),
)
def test_refusals_name_the_file_and_the_cause(read, data, cause):
    with pytest.raises(ValueError, match=rf"^\S+trace: .*{cause}.*\Z"):
        read(data)


def test_a_folder_skips_what_is_no_trace_and_judges_the_latest_cycle(tmp_path):
    late = input_bound(steps=3, rank=0)
    late.header["baseTimeNanoseconds"] = 10**15
    late.save(tmp_path / "a.json")
    input_bound(steps=2, rank=0).save(tmp_path / "b.json")
    (tmp_path / "notes.txt").write_text("slow on Tuesday")
    summary = report_on(tmp_path)
    assert summary["steps"]["count"] == 3
    assert {"1 unread file", "1 earlier trace"} <= {gap["what"] for gap in summary["not_measured"]}


def test_long_reads_show_progress(tmp_path):
    shares = []
    with mock.patch("whyidle.readers.stream.CHUNK_BYTES", 4096):
        report_on(JOB.save(tmp_path / "trace"), progress=lambda _, share: shares.append(share))
    assert len(shares) > 5
    assert shares == sorted(shares)
    assert 0.9 < shares[-1] <= 1


def damaged(data):
    edits = st.lists(st.tuples(st.integers(0, len(data) - 1), st.binary(max_size=3)), max_size=4)

    def apply(edits, length):
        edited = bytearray(data)
        for at, replacement in edits:
            edited[at : at + len(replacement)] = replacement
        return bytes(edited[: len(data) - length])

    return st.builds(apply, edits, st.integers(0, len(data)))


@given(damaged(TEXT.encode()), st.sampled_from([900, 1 << 20]))
def test_any_damage_to_json_is_survived(read, data, chunk_bytes):
    with contextlib.suppress(UnreadableError):
        assert read(data, chunk_bytes)["trace"]["kernels"] <= 60


@given(st.data())
@settings(max_examples=50)
def test_any_damage_to_an_export_is_survived(read, tmp_path_factory, data):
    export = JOB.save_as_nsys(tmp_path_factory.mktemp("nsys") / "export").read_bytes()
    with contextlib.suppress(UnreadableError):
        assert read(data.draw(damaged(export)))["trace"]["kernels"] <= 60


CATEGORIES = ["kernel", "gpu_memcpy", "cuda_runtime", "cpu_op", "python_function"]
NAMES = ["ProfilerStep#1", "ProfilerStep#2", "ProfilerStep#3", "nccl", "Memcpy HtoD (Pageable)"]
NAMES += ["cudaLaunchKernel", "cudaDeviceSynchronize", "cudaFree", "cuModuleLoad", "aten::mm"]
NAMES += ["enumerate(DataLoader)#", "Optimizer.step#", "MmBackward0", "a.py(1): f", "Memcpy DtoH"]
any_event = st.fixed_dictionaries(
    {
        "ph": st.just("X"),
        "cat": st.sampled_from(CATEGORIES),
        "name": st.sampled_from(NAMES),
        "tid": st.integers(1, 2),
        "ts": st.integers(0, 20).map(lambda ms: ms * 3000),
        "dur": st.sampled_from([0, 3, 3000, 30_000]),
        "args": st.fixed_dictionaries(
            {"correlation": st.integers(0, 4), "device": st.integers(0, 1)}
        ),
    }
)


@given(st.lists(any_event, min_size=1, max_size=25))
@settings(max_examples=300)
def test_any_events_give_an_account_that_adds_up(read, events):
    for device in read(json.dumps(events))["trace"]["devices"]:
        assert -1e-6 <= device["steady_busy_us"] <= device["busy_us"] + 1e-6
        assert device["busy_us"] <= device["span_us"] + 1e-6
