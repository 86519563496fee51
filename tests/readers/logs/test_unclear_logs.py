"""Logs whose rows, nodes or files can be told apart only by their values, and hostile sizes."""

import gzip
import re
from datetime import datetime, timedelta

import pytest
from test_ordinary_logs import (
    BARE,
    CLEAN,
    CSV,
    DMON,
    HEADER,
    IDLE_TABLE,
    POLLS,
    ROWS,
    at,
    between,
    idle,
    in_turn,
    labelled,
    means,
    notes,
    polled,
)

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.pipeline import report_on
from whyidle.readers import formats
from whyidle.report.cost import priced


@pytest.fixture
def read(tmp_path):
    def read(*files, **layout):
        for number, lines in enumerate(files):
            (tmp_path / f"log{number}").write_text("".join(f"{line}\n" for line in lines))
        path = tmp_path if len(files) > 1 else tmp_path / "log0"
        return report_on(path, layout=Layout(**layout))

    return read


def utils(summary):
    return sorted((gpu["samples"], round(gpu["util_pct_mean"])) for gpu in summary["gpus"])


def kinds(summary):
    return [finding["kind"] for finding in summary["findings"]]


def on(day, lines):
    return [line.replace("05/04", day) for line in lines]


TWO_NODES = [(POLLS, 0), (POLLS, 0), (POLLS, 40), (POLLS, 80)]
ONE_GPU = ["utilization.gpu [%], memory.used [MiB]", *polled("{u}, 9000", gpus=[0])]
IDLE_BARE = [BARE[0], *polled("{g}, 0, {w}.00")]
IDLE_DMON = [*DMON[:2], *polled("    {g}  {w}    55    0   10")]
OWN = ["time,gpu,gpu_util,power_w", *polled("{t},{g},{u},{w}")]
ALIGNED = ["     time  gpu  gpu_util  power_w", *polled("{n:<3} {t}  {g}  {u}  {w}.0")]
SERVER = (
    "INFO 05-04 09:30:{n:02} [loggers.py:1] Engine 000: Avg prompt throughput: 10.0 tokens/s, Avg "
    "generation throughput: 50.0 tokens/s, Running: 2 reqs, Waiting: 0 reqs, "
    "GPU KV cache usage: 3.0%"
)

FORMS = {
    "to_string": ALIGNED,
    "column -t": [line.replace(", ", "   ") for line in CSV],
    "saved twice by pandas": [f",Unnamed: 0,{OWN[0]}", *polled("{n},{n},{t},{g},{u},{w}")],
    "describe() below": [*OWN, ",gpu,gpu_util,power_w", "25%,0,40,110", "75%,1,80,210"],
    "a pivot": [
        ",gpu_util,gpu_util,power_w,power_w",
        "gpu,0,1,0,1",
        *polled("{t},{u},40,210,110", gpus=[0]),
    ],
    "minutes from Excel": [OWN[0], *polled("{t:%M:%S}.4,{g},{u},{w}")],
    "GPUtil": ["time,id,load,memoryUtil,power_w", *polled("{t},{g},0.{u},0.4,{w}")],
    "tasks of one node": in_turn(labelled("0: ", CSV), labelled("1: ", CSV)),
    "a server's lines": between(CSV, SERVER),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_reads_as_the_clean_file(read, form):
    summary = read(FORMS[form])
    assert means(summary) == CLEAN
    assert bool(summary["serving"]) == ("server" in form)
    if not summary["serving"]:
        assert summary["stages_s"]["total"] == pytest.approx(POLLS, rel=0.01)


def test_a_slow_row_does_not_begin_a_poll(read):
    rows = [
        f"{at(poll)}.{gpu * (4 if poll == 7 else 0)}0{gpu}, {90 * gpu} %"
        for poll in range(40)
        for gpu in (0, 1)
    ]
    assert utils(read(["timestamp, utilization.gpu [%]", *rows])) == [(40, 0), (40, 90)]


@pytest.mark.parametrize("text", ["1, {n}", "{n}, 53", "1,8999"])
def test_prints_of_whole_numbers(read, text):
    assert utils(read(between(ONE_GPU, text, every=2))) == [(POLLS, 80)]


@pytest.mark.parametrize("index", ["gpu", "other"])
def test_gpus_that_differ_in_memory_are_no_prints(read, index):
    rows = polled("{g},{u},{g}500,{poll}")
    assert utils(read([f"{index},gpu_util,mem_used_mb,gpu_temp", *rows])) == TWO_NODES[2:]


@pytest.mark.parametrize(
    ("header", "row", "gpus", "printed"),
    [
        ("index, utilization.gpu [%]", "{g}, {u}", (0, 1), "0, 3"),
        ("index, utilization.gpu [%]", "{g}, {u}", (0, 1), "1, 3"),
        ("gpu,gpu_util,mem_used_mb", "{g},{u},9000", (0, 1), "1,3,57"),
        ("utilization.gpu [%], memory.used [MiB]", "{u}, 9000", (0,), "3, 57"),
        ("utilization.gpu [%], memory.total [MiB]", "{u}, 81559", (0,), "3, 5000"),
    ],
)
def test_a_lone_print_of_whole_numbers_is_no_reading(read, header, row, gpus, printed):
    rows = polled(row, gpus=gpus)
    summary = read([header, *rows[:6], printed, *rows[6:]])
    assert means(summary) == means(read([header, *rows]))
    assert "1 unreadable line" in notes(summary)


@pytest.mark.parametrize(
    ("header", "row", "printed"),
    [
        ("utilization.gpu [%]", "{util}", "{n}"),
        ("utilization.gpu [%], utilization.memory [%]", "{util}, 40", "0, {n}"),
        ("gpu_util,gpu_mem_mb", "{util}.0,9000.0", "{n},{loss}"),
        ("step,gpu_util", "{n},{util}", "{n}00,{loss}"),
        ("elapsed_s,gpu_util", "{n}.0,{util}", "{n}00,{loss}"),
        ("time,gpu_util", "17800000{n:02}.0,{util}", "{n},3"),
        ("# gpu sm mem enc dec", "0 {util} 40 0 0", "{n} 3 3 0 0"),
        ("# gpu sm mem enc dec", "0 {util} 40 0 0", "0 {n} 3 {loss} {loss}"),
        ("#Entity GPUTL", "GPU 0 {util}", "{n}00 {loss}"),
    ],
)
def test_prints_with_as_many_numbers_as_a_row(read, header, row, printed):
    lines = [header]
    for n in range(1, 41):
        lines.append(row.format(n=n, util=88 + n % 5))
        if n % 3 == 0:
            lines.append(printed.format(n=n, loss=f"{7 / n**0.6:.4f}"))
    assert utils(read(lines)) == [(40, 90)]


@pytest.mark.parametrize(
    ("header", "row", "pause"),
    [
        ("gpu_util,mem_used_mb", "97,{leaked_mib}", "0,{leaked_mib}"),
        ("step,gpu_util", "{n},97", "{n},64.6667"),
        ("step,gpu_util", "{n},97", "{n},{mean:.2f}"),
        ("step,gpu_util", "{n},100", "{n},{mean}"),
    ],
)
def test_regular_pauses_are_no_prints(read, header, row, pause):
    lines = [
        (row, row, pause)[n % 3].format(n=n, leaked_mib=9000 + n // 3 * 20, mean=40 + n**0.5)
        for n in range(40)
    ]
    assert read([header, *lines])["gpus"][0]["samples"] == 40


def test_a_pause_between_two_jobs_is_a_reading(read):
    rows = ["90, 9000"] * 6
    summary = read(["utilization.gpu [%], memory.used [MiB]", *rows, "0, 4", *rows])
    assert summary["gpus"][0]["samples"] == 13


@pytest.mark.parametrize("foot", [["18,1200"], ["1.5,100"], ["18,1200", "1.5,100"]])
def test_totals_with_no_label(read, foot):
    summary = read(["gpu_util,power_w", *["1,100", "2,100"] * 6, *foot])
    assert means(summary) == [(12, 1.5, 100)]


def test_tasks_that_differ_only_in_power_are_nodes(read):
    warmer = [line.replace("0.00 W", "3.00 W") for line in CSV]
    assert len(read(in_turn(labelled("0: ", CSV), labelled("1: ", warmer)))["gpus"]) == 4


def test_undated_logs_end_to_end(read):
    assert utils(read(BARE + IDLE_BARE, gpu_count=4)) == TWO_NODES
    assert utils(read(DMON + IDLE_DMON, gpu_count=4)) == TWO_NODES
    assert utils(read(BARE + IDLE_BARE, gpu_count=2)) == [(2 * POLLS, 20), (2 * POLLS, 40)]
    assert len(read(BARE + IDLE_BARE[:13])["gpus"]) == 2  # A shorter run was appended.
    assert "parts" not in notes(read(DMON + IDLE_DMON + DMON))  # dmon repeats its header.
    by_clock = [line.removeprefix("2026/05/04 ") for line in CSV]
    assert utils(read(by_clock + idle(by_clock))) == TWO_NODES


def test_a_file_for_each_node_and_day(read):
    summary = read(CSV, idle(CSV), on("05/05", CSV), on("05/05", idle(CSV)))
    assert utils(summary) == [(2 * POLLS, util) for _, util in TWO_NODES]
    assert priced(summary, 3600)["cost"]["total"] == pytest.approx(4 * 2 * POLLS)


@pytest.mark.parametrize("other", [DMON, IDLE_TABLE], ids=["dmon", "a snapshot"])
def test_another_tool_s_file_adds_no_gpus(read, other):
    assert means(read(other, CSV)) == CLEAN


def test_a_snapshot_is_no_evidence_of_idleness(read):
    table = [line.replace("9000MiB", "1MiB") for line in IDLE_TABLE]
    assert kinds(read(table)) == ["INCOMPLETE_DATA"]
    summary = read(table + [SERVER.format(n=n) for n in range(0, 60, 10)])
    assert not {"GPU_UNUSED", "LOW_GPU_UTILIZATION"} & set(kinds(summary))
    assert priced(summary, 1)["cost"]["idle"] is None


def test_amd_cards_side_by_side(read):
    header = "timestamp" + ",gpu,gfx_activity,socket_power" * 2 + ","
    assert means(read([header, *polled("{t},0,{u},210,1,40,110", gpus=[0])])) == CLEAN


def test_a_chart_s_row_with_a_garbled_time(read):
    times = [*range(0, 50, 10), "5?0", *range(60, 100, 10)]
    rows = [f"{time},{90 if time == '5?0' else 40}" for time in times]
    summary = read(["Relative Time (Process),run - system/gpu.0.gpu", *rows, "Mean,45"])
    assert utils(summary) == [(10, 45)]
    assert "1 unreadable line" in notes(summary)


REFUSED = {
    "2 logs of one length.*--gpus 4.*--gpus 2": BARE + IDLE_BARE,
    "no dates, end to end": DMON + IDLE_DMON,
    "other output is mixed": between(["utilization.gpu [%]", *["80"] * 30], "{n}0"),
    "the output of npu-smi": ["| npu-smi 23.0   Version: 23.0 |", "| 0 | 0000:01:00.0 | 22 |"],
    re.escape("none of its headings (step, loss)"): ["step,loss", "1,0.5", "2,0.4"],
    "pandas left out": [*ALIGNED[:6], "..   ...  ...  ...  ...", *ALIGNED[-5:]],
    "table with no readings": ["NVIDIA-SMI 550 Driver Version", *["| 1" + " " * 3000] * 30],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_its_cause(read, cause):
    with pytest.raises(UnreadableError, match=cause):
        read(REFUSED[cause])


def test_a_huge_line_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats, "LONGEST_LINE_BYTES", 0)
    with pytest.raises(UnreadableError, match="a line is over the limit"):
        read([HEADER, *ROWS, "1," * (2 << 20)])


def test_a_gzip_bomb_is_refused_before_it_is_parsed(tmp_path):
    path = tmp_path / "log.gz"
    path.write_bytes(gzip.compress(b"index, utilization.gpu [%]\n" + b"0,1\n" * (3 << 19), 6))
    with pytest.raises(UnreadableError, match="over the limit of 200 times its size"):
        report_on(path)
    path.write_bytes(gzip.compress("\n".join([*CSV, ""]).encode() + b" " * (2 << 20), 6))
    assert means(report_on(path)) == CLEAN


def polls_from(start, minutes, util_pct=90):
    times = (start + timedelta(seconds=30 * poll) for poll in range(2 * minutes))
    return [f"{time:%Y/%m/%d %X}.400, 0, {util_pct} %, 9000 MiB, 200.00 W" for time in times]


@pytest.mark.parametrize("minutes", [20, 60, 150])
@pytest.mark.parametrize("print_lines", [[], ["saving"]])
def test_the_hour_that_comes_twice_is_counted_twice(read, minutes, print_lines):
    change = datetime(2026, 11, 1, 2)
    summer = polls_from(change - timedelta(minutes=minutes), minutes)
    summary = read([HEADER, *summer, *print_lines, *polls_from(change.replace(hour=1), minutes)])
    assert utils(summary) == [(4 * minutes, 90)]
    assert priced(summary, 60)["cost"]["total"] == pytest.approx(2 * minutes)


@pytest.mark.parametrize("start", [datetime(2026, 5, 4, 9), datetime(2026, 11, 1, 1, 30)])
def test_nodes_that_logged_for_an_hour_are_no_change_of_the_clock(read, start):
    summary = read([HEADER, *polls_from(start, 60), HEADER, *polls_from(start, 60, util_pct=10)])
    assert utils(summary) == [(120, 10), (120, 90)]
