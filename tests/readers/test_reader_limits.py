"""Files past a reader's real limits are refused in one line, under caps on memory and CPU time."""

import pytest
from support.caps import refusal_under_caps

from whyidle.cli import COMMANDS, main

RESULT = b'{"output_throughput": 1}\n'
STATUS = b"Avg prompt throughput: 1.0 tokens/s\n"
TABLE = b"Action | Mean duration (s) | Num calls | Total time (s) | Percentage % |\n"
ROW = b"run_training_batch | 1.0 | 1 | 1.0 | 1.0 |\n"


def series():
    return b"".join(b'vllm:num_requests_running{engine="%d"} 1\n' % each for each in range(110_000))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b'{"schema_version": 1, "x": [' + b"[]," * 10**7, "2,000,000 objects"),
        slow(lambda: b'{"schema_version": 1, "x": ' + b"[" * 10**6, "200 levels"),
        slow(lambda: b'{"output_throughput": 1, "x": [' + b"1," * 10**8, "20,000,000 values"),
        slow(lambda: b'{"output_throughput": 1, "x": ' + b"[" * 10**6, "200 levels"),
        slow(lambda: b'{"pg_config": ' + b"[" * 10**6, "200 levels"),
        slow(lambda: b'{"cells": [{"cell_type": [' + b"[]," * 10**7, "2,000,000 objects"),
        slow(lambda: b'{"system.gpu.0.gpu": [' + b"1," * 10**7 + b"1]}", "2,000,000 rows"),
        slow(lambda: b"vllm:num_requests_running 1" + b"\n" * 10**8, "20,000,000 lines"),
        slow(lambda: RESULT * 10**6, "10,000 results"),
        slow(lambda: b"vllm:num_requests_running 1\n" * 10**6, "100,000 pages"),
        slow(series, "100,000 series"),
        slow(lambda: STATUS * 3 * 10**6, "1,000,000 status lines"),
        slow(lambda: TABLE + ROW * 10**6, "500,000 rows"),
    ],
)
def test_a_file_past_a_limit(tmp_path, content, cause):
    assert cause in refusal_under_caps(tmp_path, content())


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_that_runs_out_of_memory_says_so_in_one_line(command, monkeypatch, capsys):
    monkeypatch.setattr(f"whyidle.cli.{command}.main", lambda _: bytes(1 << 60))
    assert main([command]) == 2
    assert capsys.readouterr().err == (
        f"whyidle: there is not enough memory for `whyidle {command}`\n"
    )
