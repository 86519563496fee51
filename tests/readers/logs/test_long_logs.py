"""Long logs are read by columns, with the same result as line by line, and within limits."""

import gzip
import math
import random
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caps import refusal_under_caps
from support.fuzz import ROUNDS, damaged
from support.log_files import means, report
from support.long_logs import FORMATS, HEADER, PREFIXES, lines_of_a_log

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.readers import logs, stream
from whyidle.readers.formats import read_file
from whyidle.readers.logs import batches, bulk, byte_columns, csv_table, fields, limits, rows
from whyidle.readers.logs.cells import parse_time_s
from whyidle.readers.logs.scanner import Scanner

BY_COLUMNS = sorted(FORMATS.keys() - {"smi_table"})


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(csv_table, "SAMPLED_ROWS", 12)
    monkeypatch.setattr(byte_columns, "FEW_CELLS", 0)


def values_of(series):
    columns = {"time": series.unix_s} | {name: series.column(name) for name in series.columns}
    return {name: str(values.tolist()) for name, values in columns.items()}


def everything_in(path, fewest_rows, layout):
    """Return all that is read from the file, and how many lines went to its readers singly."""
    offered = []
    offer = Scanner._offer

    def counted(scanner, line, raw):
        if scanner._kinds is logs.READERS:
            offered.append(line.number)
        offer(scanner, line, raw)

    with (
        mock.patch.object(bulk, "FEWEST_ROWS", fewest_rows),
        mock.patch.object(Scanner, "_offer", counted),
    ):
        try:
            text = read_file(path, layout, None)
        except UnreadableError as error:
            return str(error), len(offered)
    gpus = [
        (gpu.host, gpu.index, gpu.uuid, gpu.name, values_of(gpu.series)) for gpu in text.log.gpus
    ]
    return (text.format, text.log.gaps, gpus), len(offered)


def share_read_singly(path, data, layout=None):
    """Check that columns give what lines do."""
    path.write_bytes(data)
    by_lines, line_count = everything_in(path, math.inf, layout or Layout())
    by_columns, offered_count = everything_in(path, 1, layout or Layout())
    assert by_columns == by_lines
    return offered_count / max(line_count, 1)


def log_of(*arguments, **options):
    return "".join(lines_of_a_log(*arguments, **options)).encode()


@pytest.mark.parametrize("format", BY_COLUMNS)
def test_columns_give_what_lines_do(tmp_path, format):
    for seed in range(ROUNDS):
        rng = random.Random(f"{format}{seed}")
        prefix = rng.choice(list(PREFIXES))
        data = log_of(format, 40, rng.choice((1, 3, 4)), prefix, rng.choice((0.02, 0.1)), seed)
        if rng.random() < 0.3:
            data = data.replace(b"\n", b"\r\n")
        if rng.random() < 0.3:
            data = damaged(data, rng)
        share_read_singly(tmp_path / "gpu.log", data)


@pytest.mark.parametrize(
    ("format", "prefix"), [("smi_csv", "srun"), ("dated_dmon", ""), ("dcgmi", "ts")]
)
def test_untidy_lines_cost_only_their_own_share(tmp_path, monkeypatch, format, prefix):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 8000)
    data = log_of(format, 250 // len(PREFIXES[prefix]), 8, prefix, 0.01).replace(b"\n", b"\r\n")
    assert share_read_singly(tmp_path / "gpu.log", data) < 0.3


def test_another_monitor_s_lines_cost_only_their_own_share(tmp_path):
    vmstat = " 3  0    0 8000  100  2000  0  0  4  4 90 90 30 10 60  0  0\n"
    text = " r  b swpd free buff cache si so bi bo in cs us sy id wa st\n" + "".join(
        line + vmstat * (", 7, " in line) for line in lines_of_a_log("smi_csv", 100)
    )
    assert share_read_singly(tmp_path / "job.out", text.encode()) < 0.45


def test_named_columns_are_read_by_columns(tmp_path):
    data = log_of("smi_csv", 60).partition(b"\n")[2]
    assert share_read_singly(tmp_path / "gpu.log", data, Layout(tuple(HEADER.split(", ")))) < 0.4


def test_rows_follow_a_change_of_header(tmp_path):
    """Rows of one shape mean something else under each header, and to a reader that begins late."""
    numbers = "".join(f"{row % 2}, {row % 80 + 10}, {row % 70 + 20}\n" for row in range(500))
    headers = ("index, utilization.gpu, power.draw", "index, power.draw, utilization.gpu")
    text = "".join(f"{header}\n{numbers}" for header in (*headers, headers[0], "# gpu sm pwr"))
    assert share_read_singly(tmp_path / "gpu.log", text.encode()) < 0.5


def as_cells(texts):
    return np.array([text.encode() for text in texts], "S48")


def texts_like(*patterns):
    """Return a strategy for cells that have any digit for each 0 in one of the patterns."""

    def filled(pattern, rng):
        return ["".join(rng.choice("0012789") if c == "0" else c for c in pattern) for _ in "1234"]

    return st.builds(filled, st.sampled_from(patterns), st.randoms(use_true_random=True))


@settings(max_examples=60 * ROUNDS, derandomize=True, deadline=None)
@given(
    st.sampled_from([*fields.QUERY.values(), *fields.DCGM.values()]),
    texts_like("000", "00 %", "0.000", "00,000 MiB", "000.00 W", "0.0GB", "0e0", "2147483640", ""),
)
def test_a_column_of_numbers_is_parsed_as_each_cell_is(field, texts):
    expected = [batches.number_in(field, text) for text in texts]
    np.testing.assert_array_equal(byte_columns._numbers(field, as_cells(texts)), expected)


@settings(max_examples=60 * ROUNDS, derandomize=True, deadline=None)
@given(
    texts_like(
        *("2026/10/10 10:00:00.000", "2026-00-00T00:00:00,000000+00:00", "0:00:00 PM", "00:00.0"),
        *("Sun Mar 10 10:00:00 2026", "0000000000.000", "45000.000", "00:00 2026/03/11 10:00:00"),
    )
)
def test_a_column_of_times_is_parsed_as_each_cell_is(texts):
    np.testing.assert_array_equal(
        byte_columns.times_in(as_cells(texts)), [*map(parse_time_s, texts)]
    )


def test_a_column_is_narrow_until_a_value_needs_more(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BATCH_ROWS", 4)
    powers = [*range(300, 320), 300.01]
    path = tmp_path / "gpu.csv"
    lines = [f"0, 50 %, {power:.2f} W\n" for power in powers]
    path.write_text("".join(["index, utilization.gpu [%], power.draw [W]\n", *lines]))
    series = read_file(path, Layout(), None).log.gpus[0].series
    assert series.columns["util_pct"].itemsize == 4
    assert series.column("util_pct").dtype == np.float64
    assert series.column("power_w").tolist() == powers


@pytest.mark.parametrize(
    ("size_bytes", "line_count", "message"),
    [(120_000, 10**6, "MiB for a log"), (10**6, 1000, "1,000 lines for a log")],
)
def test_a_log_over_a_limit_is_refused_before_it_is_read(
    tmp_path, monkeypatch, size_bytes, line_count, message
):
    monkeypatch.setattr(limits, "LOG", limits.Limits("a log", size_bytes, line_count))
    path = tmp_path / "gpu.csv.gz"
    path.write_bytes(gzip.compress(log_of("smi_csv", 250), 1))
    refusal, offered_count = everything_in(path, math.inf, Layout())
    assert re.search(f"gpu.csv.gz: over the limit of .*{message}", refusal)
    assert offered_count < 800


def test_rows_side_by_side_are_limited_too(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 200)
    (tmp_path / "gpu.csv").write_text("time,gpu0_util,gpu1_util\n" + "10:00:00,50,60\n" * 101)
    with pytest.raises(UnreadableError, match="over the limit of 200 readings"):
        read_file(tmp_path / "gpu.csv", Layout(), None)


def many_cards():
    line = b'DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-%d"} 1\n'
    return b"".join(line % number for number in range(10**6))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"index, utilization.gpu [%]\n" + b"0,1\n" * 41 * 10**6, "40,000,000 lines"),
        (lambda: b"index, utilization.gpu [%]\n0, 1 %\n" + b"\n" * 10**8, "40,000,000 lines"),
        (lambda: HEADER.encode() + b"\n" + b"1," * 10**7, "a line is over the limit of 16 MiB"),
        (many_cards, "4,096 GPUs"),
        (lambda: b"<nvidia_smi_log>\n<gpu>\n" + (b"<a>" * 10**4 + b"\n") * 10**3, "cut short"),
        (lambda: b'{"card0": {\n' + (b'"a": [' + b"[]," * 10**4 + b"\n") * 10**3, "no row"),
        (lambda: b"_runtime,system.gpu.0.gpu\n" + b"1,1\n" * 11 * 10**6, "10,000,000 lines"),
        (lambda: b'{"system.gpu.0.gpu": [' + b"[]," * 10**7, "2,000,000 objects"),
        (lambda: b'{"system.gpu.0.gpu": ' + b"[" * 10**6, "damaged"),
    ],
)
def test_a_hostile_log_is_refused_under_caps(tmp_path, content, cause):
    assert cause in refusal_under_caps(tmp_path, content())


@pytest.mark.parametrize("format", ["smi_csv", "dmon", "unitless_csv"])
def test_a_copy_of_a_log_is_no_second_node(tmp_path, format):
    text = log_of(format, 30, 2).decode()
    summary = report(tmp_path, text[: len(text) * 2 // 3], text, text)
    assert means(summary) == means(report(tmp_path, text))
    notes = [gap["what"] for gap in summary["not_measured"] if gap["id"] == "unread_files"]
    assert notes == [f"{number}.log, which is a copy of 1.log" for number in (2, 0)]


def test_nodes_that_read_alike_are_no_copies(tmp_path):
    steady = "index, utilization.gpu [%]\n" + "0, 0 %\n" * 5 + "0, 100 %\n" * 50
    assert len(report(tmp_path, steady, steady)["gpus"]) == 2
    text = log_of("smi_csv", 30, 2).decode()
    at = text.index("81559", len(text) // 2)
    assert len(report(tmp_path, text, text[:at] + "8" * 5 + text[at + 5 :])["gpus"]) == 4
