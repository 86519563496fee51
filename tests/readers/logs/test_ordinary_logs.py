"""One set of readings, kept in the ways that people keep them. Each must read as the clean file."""

import gzip
import io
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from whyidle.cli import main
from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.pipeline import report_on
from whyidle.readers import stream

POLLS = 12
CLEAN = [(POLLS, 80, 210), (POLLS, 40, 110)]  # Each GPU's rows, utilization and watts.


def at(poll):
    return datetime(2026, 5, 4, 9, 30) + timedelta(seconds=poll)


def util(poll, gpu):
    return (80, 40)[gpu] + (-3, 0, 3)[poll % 3]


def polled(row, head=(), gpus=(0, 1)):
    """Return the lines of every poll, from templates."""
    lines = []
    for poll in range(POLLS):
        lines += [line.format(t=at(poll)) for line in head]
        for gpu in gpus:
            figures = {"u": util(poll, gpu), "w": CLEAN[gpu][2], "g": gpu, "n": 2 * poll + gpu}
            lines += row.format(t=at(poll), poll=poll, **figures).split("\n")
    return lines


HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W]"
ROWS = polled("{t:%Y/%m/%d %X}.40{g}, {g}, {u} %, 9000 MiB, {w}.00 W")
CSV = [HEADER, *ROWS]
BARE = ["index, utilization.gpu [%], power.draw [W]", *polled("{g}, {u}, {w}.00")]
NAMED = ["index, name, utilization.gpu [%], power.draw [W]", *polled("{g}, L40S, {u} %, {w} W")]
DMON = ["# gpu  pwr gtemp   sm  mem", "# Idx    W     C    %    %"]
DMON += polled("    {g}  {w}    55   {u}   10")
TABLES = polled(
    "|   {g}  NVIDIA L40S      On  | 00000000:0{g}:00.0 Off |       0 |\n"
    "| N/A   55C    P0  {w}W / 350W |  9000MiB / 46068MiB |  {u}%  Default |\n+---+---+",
    head=("{t:%c}", "| NVIDIA-SMI 560.35.03   Driver Version: 560.35.03   CUDA Version: 12.6 |"),
)
IDLE_TABLE = [re.sub(r"\d+%", "0%", line) for line in TABLES[:8]]
QUERY = polled(
    "GPU 00000000:0{g}:00.0\n    FB Memory Usage\n        Used   : 9000 MiB\n"
    "    BAR1 Memory Usage\n        Used   : 3 MiB\n    Utilization\n        Gpu   : {u} %\n"
    "        Memory   : 7 %\n    GPU Power Readings\n        Power Draw   : {w}.00 W\n"
    "    Module Power Readings\n        Power Draw   : 999.00 W",
    head=("======NVSMI LOG======", "Timestamp   : {t:%c}", "Attached GPUs   : 2"),
)
VMSTAT = " r  b swpd free buff cache si so bi bo in cs us sy id wa st"
VMSTAT_ROW = " 3  0    0 8000  100  2000  0  0  4  4 90 90 30 10 60  0  0"
COMMAND = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used,power.draw"
START_UP = [f"loading part {part} on the gpu" for part in range(2100)]


def between(lines, text, every=3):
    return [
        each
        for number, line in enumerate(lines, 1)
        for each in ([line, text.format(n=number)] if number % every == 0 else [line])
    ]


def idle(lines):
    return [re.sub(r"\d+( ?%)", r"0\1", line) for line in lines]


def in_turn(*nodes):
    return [line for lines in zip(*nodes, strict=True) for line in lines]


def labelled(label, lines):
    return [label + line for line in lines]


def side_by_side(header, row):
    rows = (row.format(t=at(poll), a=util(poll, 0), b=util(poll, 1)) for poll in range(POLLS))
    return [header, *rows]


@pytest.fixture
def read(tmp_path):
    def read(lines, **layout):
        path = tmp_path / "job.out"
        path.write_bytes("".join(f"{line}\n" for line in lines).encode())
        return report_on(path, layout=Layout(**layout))

    return read


def means(summary):
    return [
        (gpu["samples"], pytest.approx(gpu["util_pct_mean"]), pytest.approx(gpu["power_w_mean"]))
        for gpu in summary["gpus"]
    ]


def notes(summary):
    return "; ".join(gap["what"] for gap in summary["not_measured"])


PREFIXES = [
    " 3: ",
    "gpu-07: ",
    "alder: ",
    "> > ",
    "[pod/train-0/main] 2026-05-04T09:30:00.123456789Z ",
    "2026-05-04T09:30:00.1+02:00 stdout F ",
    "trainer-1  | ",
    "May  4 09:30:00 box python[71]: ",
    "2026-05-04 09:30:00,123 - monitor - INFO - ",
    "[2026-05-04 09:30:00,123][train][INFO] - ",
    "2026-05-04 09:30:00.123 | INFO     | train:watch:12 - ",
    "INFO:root:",
    "\x1b[36m(Worker pid=81)\x1b[0m ",
    "[1,0]<stdout>:",
    "[rank0]: ",
    "\rEpoch 2:  30%|###  | 3/10 [00:01<00:02, 3.10it/s, loss=0.5]",
]


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_changes_nothing(read, prefix):
    for lines in (CSV, BARE, DMON, TABLES):
        summary = read(labelled(prefix, lines))
        assert means(summary) == CLEAN
        assert "unreadable" not in notes(summary)


TIMED = {
    "a late header": START_UP + CSV,
    "an idle table, and the log far below": IDLE_TABLE + START_UP + CSV,
    "prints": between(CSV, "epoch 1, step {n}, loss 0.4"),
    "a print of headings": ["lr, temperature, memory", "gpu_util, gpu_mem", *TABLES],
    "a bar before one GPU's rows": [
        f"\r 9%|#  | 9/99 [00:01<?, ?it/s]{line}" if ", 0, " in line else line for line in CSV
    ],
    "another program's bar": [HEADER, *labelled("\r3/9 [=>..] eta 0:12, loss 0.4321", ROWS)],
    "a command with no header": [f"me@box:~$ {COMMAND} --format=csv,noheader -l 1", *ROWS, "^C"],
    "a wrapped command": [
        f"$ {COMMAND[:33]}\\",
        f"> {COMMAND[33:]} \\",
        "> --format=csv,noheader",
        *ROWS,
    ],
    "another query in the middle": [
        *CSV[:9],
        "name, memory.total [MiB]",
        "L40S, 46068 MiB",
        *CSV[9:],
    ],
    "processes": polled(
        "{t:%Y/%m/%d %X}, {g}, {u} %, 9000 MiB, {w} W",
        head=("pid, used_gpu_memory [MiB]", "71, 8000 MiB", HEADER),
    ),
    "decimal commas": [line.replace(".00 W", ",00 W") for line in CSV],
    "Docker's JSON": [json.dumps({"log": line + "\n", "stream": "stdout"}) for line in CSV],
    "a notebook": json.dumps(
        {"cells": [{"cell_type": "code", "outputs": [{"output_type": "stream", "text": text}]}]}
        if (text := [line + "\n" for line in TABLES])
        else {},
        indent=1,
    ).split("\n"),
    "more numeric prints than tables": between(TABLES, "{n}, 0.4", every=1),
    "double-spaced tables": between(TABLES, "", every=1),
    "prints within tables": between(TABLES, "step {n} | loss 0.4 | 3 it/s"),
    "ts": [f"{at(max(n - 2, 0) // 2):%b %d %X} {line}" for n, line in enumerate(DMON)],
    "date in a loop": polled("{u} %, {w} W", head=("{t:%c}", "utilization.gpu, power.draw")),
    "dmon's own times": ["#Time gpu pwr sm", *polled("{t:%X} {g} {w} {u}")],
    "nvidia-smi -q": QUERY,
    "gpustat": polled(
        "[{g}] NVIDIA L40S | 55°C,  30 %,  {u} %,  {w} / 350 W |  9000 / 46068 MB | me(8990M)",
        head=("box   {t:%c}  560.35.03",),
    ),
    "a row of totals": [*CSV, "Total, , 100, , 320", ", , 60 %, 9000 MiB, 160.00 W"],
    "a torn line that fits": [*CSV, "4 09:30:59.400, 2, 5 %, 9000 MiB, 50.00 W"],
    "the remains of an older log": [*CSV, "iB, 50.00 W"]
    + [line.replace("/05/", "/04/").replace(", 1, ", ", 2, ") for line in ROWS],
    "the newest first": [HEADER, *reversed(ROWS)],
    "pandas' index": [
        "index,time,gpu_id,gpu_util,power_w",
        *polled("{n},{t},{g},{u},{w}"),
    ],
    "own headings": [
        "Timestamp,GPU,GPU Utilization (%),Power Draw (W),cpu_util,avg_gpu_util",
        *polled("{t:%FT%X},cuda:{g},{u},{w},5,1"),
    ],
    "seconds since the start": [
        "elapsed_ms;device;gpuLoad;gpu_power_mw",
        *polled("{poll}000;{g};0,{u};{w}000"),
    ],
    "NVML's milliwatts": ["ts,gpu,util,power", *polled("{t:%Y%m%d_%H%M%S},{g},{u},{w}000")],
    "a column for each GPU": side_by_side(
        "time,cpu_pct,mem_used_mb,gpu0_util,gpu0_w,GPU 1 Usage (%),gpu_power_1",
        "{t},5,99,{a},210,{b},110",
    ),
    "the time before the first GPU only": side_by_side(
        "timestamp,gpu_util,power_w", "{t:%FT%X},123456789+00:00,{a}, 210\n{b}, 110"
    ),
    "a Markdown table": [
        "| time | gpu | util | power |",
        "|--|--|--|--|",
        *polled("| {t} | {g} | {u}% | {w} |"),
    ],
}
UNTIMED = {
    "the remains of another card's log": [
        *NAMED,
        "0.00",
        *(row.replace("L40S", "T4") for row in NAMED[2:]),
    ],
    "numeric prints": between(BARE, "1, 0.4, {n}"),
    "numeric prints among units": between([BARE[0], *polled("{g}, {u} %, {w}.00 W")], "1, {n}, 4"),
    "numeric prints in dmon": between(DMON, "1 {n} 5 4 3"),
    "a print joined to dmon's rows": DMON[:2] + labelled("\rstep 3 loss 0.4", DMON[2:]),
    "one date at the top": [f"{at(0):%c}", *DMON],
    "an idle table, and dmon far below": IDLE_TABLE + START_UP + DMON,
    "a step's duration": ["time,gpu,util,power", *polled("0.{u},{g},{u},{w}")],
}


@pytest.mark.parametrize("form", [*TIMED, *UNTIMED])
def test_it_reads_as_the_clean_file(read, form):
    summary = read({**TIMED, **UNTIMED}[form])
    assert means(summary) == CLEAN
    assert summary["stages_s"]["total"] == (pytest.approx(POLLS) if form in TIMED else None)


def test_prints_in_another_encoding(tmp_path):
    (tmp_path / "job.out").write_bytes(
        "\n".join(between(CSV, "正在训练" * 20, every=1)).encode("gbk")
    )
    assert means(report_on(tmp_path / "job.out")) == CLEAN


def test_a_long_print_is_passed_over(read):
    assert means(read([*CSV[:5], "util_" * 6000 + "!", "x" * 40_000, *CSV[5:]])) == CLEAN


def test_chunks_may_end_anywhere(read, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 37)
    for lines in (START_UP[:50] + CSV, DMON[2:8] + DMON[:2] + DMON[8:], labelled("0: ", TABLES)):
        assert means(read(lines)) == CLEAN


@pytest.mark.parametrize("lines", [CSV, DMON])
def test_vmstat_and_a_time_out_in_the_same_file(read, lines):
    time_out = (
        "[rank1]:[E504 09:40:00.1 ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, "
        "Timeout(ms)=600000) ran for 600010 milliseconds before timing out."
    )
    summary = read([VMSTAT, *between(lines, VMSTAT_ROW), time_out])
    assert means(summary) == CLEAN
    assert summary["host"]["cpu_pct_mean"] == 40
    assert summary["verdict"]["kind"] == "HANG"
    assert "unreadable" not in notes(summary)


WITH_UUID = [f"{HEADER}, uuid", *(f"{row}, GPU-a{number % 2}" for number, row in enumerate(ROWS))]
TWO_NODES = {
    "srun -l": (in_turn(labelled("0: ", TABLES), labelled("1: ", idle(TABLES))), {}),
    "pdsh": (in_turn(labelled("alder: ", CSV), labelled("birch: ", idle(CSV))), {}),
    "end to end": (CSV + idle(CSV), {}),
    "uuids": (in_turn(WITH_UUID, [line.replace("-a", "-b") for line in idle(WITH_UUID)]), {}),
    "--gpus": (in_turn(CSV, idle(CSV)), {"gpu_count": 4}),
}


@pytest.mark.parametrize("form", TWO_NODES)
def test_two_nodes_stay_apart(read, form):
    lines, layout = TWO_NODES[form]
    summary = read(lines, **layout)
    assert sorted(gpu["util_pct_mean"] for gpu in summary["gpus"]) == [0, 0, 40, 80]
    assert "BURSTY_GPU" not in [finding["kind"] for finding in summary["findings"]]


def test_tasks_of_one_node_do_not_double_its_gpus(read):
    assert means(read(in_turn(labelled("0: ", WITH_UUID), labelled("1: ", WITH_UUID)))) == CLEAN
    assert "tasks share GPUs" in notes(read(in_turn(labelled("0: ", CSV), labelled("1: ", CSV))))


def test_one_gpu_may_swing_with_every_poll(read):
    rows = [re.sub(r"\d+ %", f"{99 * (n % 2)} %", row) for n, row in enumerate(ROWS[::2])]
    assert read([HEADER, *rows])["verdict"]["kind"] == "BURSTY_GPU"


def test_periodic_work_is_not_taken_for_several_nodes(read):
    rows = [f"{at(poll)},0,{(98, 2)[poll % 4 > 0]},{(80, 50)[poll % 4 > 0]}" for poll in range(40)]
    assert read(["time,gpu,util,temp", *rows])["verdict"]["kind"] == "BURSTY_GPU"


def test_with_no_index_a_lost_row_shifts_no_others(read):
    rows = [f"{at(poll)}.00{gpu}, {10 * gpu} %" for poll in range(30) for gpu in range(8)]
    del rows[15]
    summary = read(["timestamp, utilization.gpu [%]", *rows])
    assert [gpu["util_pct_mean"] for gpu in summary["gpus"]] == list(range(0, 80, 10))


def test_the_time_between_sessions_is_not_counted(read):
    summary = read(CSV + [line.replace("05/04", "05/11") for line in CSV])
    assert [gpu["samples"] for gpu in summary["gpus"]] == [2 * POLLS] * 2
    assert summary["stages_s"]["total"] == pytest.approx(2 * POLLS)
    assert "2 sessions" in notes(summary)


def test_a_count_of_rows_is_not_a_gpu_s_index(read):
    lines = ["index,timestamp,utilization.gpu [%],power_w", *polled("{poll},{t},{u},{w}", gpus=[0])]
    assert means(read(lines)) == CLEAN[:1]


@pytest.mark.parametrize(
    ("heading", "cell", "expected_bytes"),
    [
        ("gpu_mem_gb", "2", 2 << 30),
        ("vram_used", "2048", 2 << 30),
        ("gpu_memory", str(2 << 30), 2 << 30),
        ("gpu_memory", "2.5", None),
        ("gpu_memory", "25 %", None),
        ("ram_pct,mem_used_mb", "5,2048", None),
    ],
)
def test_memory_is_read_only_where_its_unit_and_owner_are_known(
    read, heading, cell, expected_bytes
):
    summary = read([f"gpu_util,{heading}", *[f"50,{cell}"] * 5])
    assert summary["gpus"][0]["memory_used_bytes_max"] == expected_bytes


AMBIGUOUS = {
    "two nodes with no labels": (in_turn(CSV, idle(CSV)), "several nodes' rows.*--gpus 4"),
    "two nodes in blocks": (
        [*CSV[:19], *idle(CSV[:19]), *CSV[19:], *idle(CSV[19:])],
        "several nodes",
    ),
    "two nodes' dmon": (
        in_turn(DMON, [re.sub(r"\d+   10", "0   10", row) for row in DMON]),
        "several nodes",
    ),
    "a print joined to an index": (
        [BARE[0], *labelled("loss 0.4", BARE[1:])],
        "other output is mixed",
    ),
    "an idle table above rows with no header": (IDLE_TABLE + START_UP + ROWS, "ambiguous"),
    "prints that could be rows": (
        between(["index, utilization.gpu [%]", *polled("{g}, {u}")], "1, {n}"),
        "out of turn",
    ),
    "a query, and rows of another below": (NAMED[:3] + ROWS, "5 columns are ambiguous"),
    "memory that began idle": (["gpu_usage,t", *["0,1"] * 200, *["9000,2"] * 99], "99 of its 299"),
    "a table of results": (["model,batch,gpu_util", "vit,8,20", "bert,8,95"], "table of results"),
    "a header of other columns": (["time,gpu_util,temp", *ROWS], "names 3 columns.*have 5"),
    "a heading of another unit": (["step,gpu_usage", *polled("{n},9{u}")], "not what its header"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_what_is_ambiguous_is_refused_with_its_cause(read, form):
    lines, cause = AMBIGUOUS[form]
    with pytest.raises(UnreadableError, match=cause):
        read(lines)


@pytest.mark.skipif(not shutil.which("watch"), reason="needs watch")
@pytest.mark.parametrize("terminal", ["xterm", "screen"])
def test_what_watch_drew_into_a_file(tmp_path, terminal):
    for poll in range(3):
        (tmp_path / f"table{poll}").write_text("\n".join(TABLES[8 * poll : 8 * poll + 8]))
    shown = 'set -- table*; cat "$1" && rm "$1"'  # It fails once all have been shown.
    drawn = subprocess.run(
        ["watch", "-e", "-n", "0.1", shown],
        cwd=tmp_path,
        env={**os.environ, "TERM": terminal, "COLUMNS": "100", "LINES": "30"},
        input=b"q",
        capture_output=True,
        timeout=60,
    ).stdout
    (tmp_path / "watch.log").write_bytes(drawn)
    assert means(report_on(tmp_path / "watch.log")) == [(3, 80, 210), (3, 40, 110)]


def test_standard_input(monkeypatch, capsys, tmp_path):
    def run(data, *words):
        reading, writing = os.pipe()
        os.write(writing, data)
        os.close(writing)
        with open(reading, "rb") as pipe:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
            return main([*words, "--json"]), *capsys.readouterr()

    text = "\n".join([*CSV, ""]).encode()
    for data in (text, gzip.compress(text)):
        assert means(json.loads(run(data, "report", "-")[1])) == CLEAN
    kernel = {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": 1, "dur": 9}
    trace = json.dumps({"traceEvents": [{**kernel, "args": {"device": 0, "stream": 7}}]})
    assert json.loads(run(trace.encode(), "report", "-")[1])["trace"]["kernels"] == 1
    (tmp_path / "before.csv").write_bytes(text)
    assert run(text, "compare", str(tmp_path / "before.csv"), "-")[0] == 0
    assert run(b"", "report", "-")[::2] == (2, "whyidle: <stdin>: the file is empty\n")
