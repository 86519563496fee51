"""The lines of NCCL's watchdog, gloo and torchrun in a job's output."""

import gzip
import json

import pytest
from support.flights import dump_signal, timeout, timeouts, torchrun, traceback

from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on
from whyidle.readers.stream import CHUNK_BYTES
from whyidle.render.style import Style
from whyidle.render.text import render_text

WORLD = "INFO starting with world_size=4\n"
LATE_2 = WORLD + timeouts([0, 1, 3])
GLOO = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation"
ABORTED = "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 1."
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
OLD = (
    "[E ProcessGroupNCCL.cpp:828] [Rank {}] Watchdog caught collective operation timeout: WorkNCCL("
    "SeqNum=9, OpType=BROADCAST, Timeout(ms)=1800000) ran for 1805 milliseconds before timing out."
)
TABLE = """
| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |
|   0  NVIDIA H100 80GB HBM3          On  |   00000000:18:00.0 Off |                    0 |
| N/A   41C    P0            120W /  700W |   70000MiB /  81559MiB |    100%      Default |
"""


@pytest.fixture
def read(tmp_path):
    def read(*texts):
        paths = [tmp_path / f"{number}.out" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        summary = report_on(*paths)
        json.dumps(summary, allow_nan=False)
        assert render_text(summary, Style()).startswith("whyidle: ")
        return summary

    return read


def said(summary):
    verdict = summary["verdict"]
    return " ".join(str(verdict[key]) for key in ("kind", "cause", "ranks") if verdict[key])


def prefixed(prefix):
    return "".join(prefix + line for line in LATE_2.splitlines(keepends=True))


def _wrapped(text):
    return text.replace("OpType", "OpTy\npe").replace("(ms)=", "(ms)=\n").replace("PG status", "\n")


SAVED = {
    "plain": LATE_2,
    "srun": prefixed(" 1: "),
    "tee": prefixed("[default0]:"),
    "ray": prefixed("\x1b[36m(RayTrainWorker pid=31, ip=10.0.0.2)\x1b[0m "),
    "kubectl": prefixed("[pod/job-0/main] 2025-08-13T12:10:00.1Z "),
    "progress": prefixed("\r 42%|████▏     | 42/100 [01:00<01:20]"),
    "docker": "".join(json.dumps({"log": line + "\n"}) + "\n" for line in LATE_2.splitlines()),
    "utf-16": LATE_2.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(LATE_2.encode()),
    "across_chunks": "step\n" * (2 * CHUNK_BYTES // 5 - 30) + LATE_2 + "exit\n",
    "long_line": "." * 100_000 + "\n" + LATE_2,
    "wrapped": WORLD + "".join(_wrapped(timeout(rank)) for rank in (0, 1, 3)),
    "twice": LATE_2 + torchrun(0, -6) + LATE_2,
}


@pytest.mark.parametrize("form", SAVED)
def test_the_silent_rank_is_named_however_the_log_was_saved(read, form):
    summary = read(SAVED[form])
    assert (said(summary), summary["status"]) == ("HANG [2]", "failed")
    assert summary["verdict"]["where"] == "/job/train.py:40"


def steps(first, last):
    return "".join(f"step {step} loss 2.5\n" for step in range(first, last + 1))


CRASH = traceback(1, OUT_OF_MEMORY) + torchrun(1, 1, [0])
RESUMED = "Resuming from checkpoint\n"
CAUGHT = traceback(0, "RuntimeError: no").replace("]: ", "]:W0813 12:00:00.1 7 frame.py:9] ")
DATED = steps(1, 9).replace("step", "2025-08-13 {0} step")
CASES = {
    "caught by Dynamo": (CAUGHT + "[rank0]: INFO: compiled\n" + LATE_2, "HANG [2]"),
    "dated later": (LATE_2 + DATED.format("13:00:00"), "INCOMPLETE_DATA"),
    "stuck at one step": (steps(1, 9) + LATE_2 + "2025-08-13 13:00:00 step 9\n" * 5, "HANG [2]"),
    "dated earlier": (LATE_2 + DATED.format("11:59:00"), "HANG [2]"),
    "crashed, then finished": (CRASH + steps(1, 9) + "Training complete", "INCOMPLETE_DATA"),
    "the last rank spoke earlier": ("[rank1]:[W813 a warning\n" + timeout(0), "HANG [1]"),
    "sized by a banner": ("rank 0/4 is ready\n" + timeouts(range(4)), "HANG network"),
    "not sized by a node": ("local rank 0/4 is ready\n" + timeouts(range(4)), "HANG"),
    "crashed, then trained on": (steps(1, 9) + CRASH + steps(5, 20), "INCOMPLETE_DATA"),
    "hung, then resumed": (steps(1, 40) + LATE_2 + RESUMED + steps(21, 30), "INCOMPLETE_DATA"),
    "resumed, then hung": (CRASH + RESUMED + steps(1, 9) + LATE_2, "HANG [2]"),
    "stderr, then stdout": (CRASH + steps(1, 9), "RANK_DIED [1]"),
    "a file for each rank": (steps(1, 9) + LATE_2 + RESUMED + steps(1, 10), "HANG [2]"),
    "one line": (timeout(1), "HANG"),
    "one line, cut": (timeout(1).splitlines()[0].partition("[Rank 1]")[2], "HANG"),
    "an excerpt": (timeouts([1, 2]), "HANG"),
    "a gap": (timeouts([1, 2, 3]), "HANG [0]"),
    "run together": ("".join(timeout(rank).splitlines()[0] for rank in (1, 2, 3)), "HANG [0]"),
    "torch 1": ("".join(OLD.format(rank) for rank in (1, 2, 3)), "HANG [0]"),
    "no size": (timeouts(range(4)), "HANG"),
    "all arrived": (WORLD + timeouts(range(4)), "HANG network"),
    "sized by all-gather": (timeouts(range(3), op="_ALLGATHER_BASE", sizes=(2, 8)), "HANG [3]"),
    "sized by torchrun": (timeout(0) + torchrun(0, -6, stopped=[1]), "HANG [1]"),
    "one node of two": ("WORLD_SIZE=8\n" + timeouts(range(4)), "HANG"),
    "Ray hid some": (LATE_2.replace("out.\n", "out. [repeated 2x across cluster]\n"), "HANG"),
    "behind": (timeout(0) + dump_signal(1, 56, 56) + dump_signal(2, 57, 56), "HANG [1]"),
    "woke afterwards": (timeout(0) + dump_signal(1, 56, 56) + traceback(1, ABORTED), "HANG [1]"),
    "never began": (timeout(0, seq=1) + dump_signal(1, -1, -1), "HANG [1]"),
    "came too late": (LATE_2 + timeout(2, at="12:20:30"), "HANG [2]"),
    "operation": (LATE_2 + timeout(2, op="BROADCAST"), "HANG mismatch [2]"),
    "size": (LATE_2 + timeout(2, sizes=(1, 1)), "HANG mismatch [2]"),
    "one against one": (timeout(0) + timeout(1, op="BROADCAST"), "HANG mismatch"),
    "out of step": (LATE_2 + timeout(2, seq=56), "HANG [2]"),
    "unnamed groups": (OLD.format(0) + OLD.format(1) + OLD.format(2).replace("=9", "=900"), "HANG"),
    "a bystander": (timeout(0, group="3") + dump_signal(1, 5, 5), "HANG"),
    "only signals": (dump_signal(0, 5, 5).replace(" rank 0", "this local rank"), "HANG"),
    "sends": (WORLD + timeouts([0, 2], op="SEND") + timeouts([1, 3], op="RECV"), "HANG"),
    "crash": (traceback(2, OUT_OF_MEMORY) + LATE_2 + torchrun(0, -6), "RANK_DIED [2]"),
    "crash alone": (traceback(1, "ValueError: bad") + torchrun(1, 1, [0]), "RANK_DIED [1]"),
    "killed": (torchrun(2, -9, at="12:00:00") + LATE_2, "RANK_DIED [2]"),
    "killed afterwards": (LATE_2 + torchrun(2, -9), "HANG [2]"),
    "interrupted": (LATE_2 + traceback(2, "KeyboardInterrupt"), "HANG [2]"),
    "aborted": (torchrun(0, -6), "INCOMPLETE_DATA"),
    "restarted": (
        timeouts([1, 2, 3], seq=9, at="09:00:00") + torchrun(1, -6, at="09:01:00") + LATE_2,
        "HANG [2]",
    ),
    "crashed, then restarted": (
        traceback(2, OUT_OF_MEMORY) + torchrun(2, 1, at="09:00:00") + LATE_2,
        "HANG [2]",
    ),
    "gloo": (WORLD + "".join(traceback(rank, GLOO) for rank in (0, 2, 3)), "HANG [1]"),
    "gloo, all": (WORLD + "".join(traceback(rank, GLOO) for rank in range(4)), "HANG"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rank_is_named_only_where_the_lines_show_it(read, case):
    text, expected = CASES[case]
    assert said(read(text)) == expected


def test_ranks_within_a_group_are_not_taken_for_global_ones(read):
    options = {"group": "5", "op": "ALLGATHER", "sizes": (1, 4)}
    text = "".join(timeout(1 + 2 * local, local=local, **options) for local in (0, 1, 3))
    assert said(read(text)) == "HANG [5]"


def test_groups_that_share_a_number_are_not_compared(read):
    text = "".join(
        timeout(rank, group="2", local=rank % 2, sizes=(rank // 2 + 1,) * 2) for rank in range(4)
    )
    assert said(read(text)) == "HANG"


def test_each_rank_may_have_a_file_of_its_own(read):
    crash = traceback(2, OUT_OF_MEMORY)
    summary = read(timeout(0), timeout(1), crash)
    assert (said(summary), summary["verdict"]["where"]) == ("RANK_DIED [2]", "/job/train.py:88")
    assert "OutOfMemoryError" in summary["verdict"]["evidence"]


def test_a_log_with_a_table_gives_both(read):
    summary = read(TABLE + LATE_2)
    assert (said(summary), summary["gpus"][0]["util_pct_mean"]) == ("HANG [2]", 100)


def test_an_error_that_was_caught_is_no_failure(read):
    with pytest.raises(UnreadableError, match="no NCCL time-out"):
        read(traceback(0, "ValueError: retrying").replace("[rank0]: ", ""))


@pytest.mark.parametrize(
    "message",
    [
        "401 for url: https://me:hunter2@hub.example/m?sig=hunter2",
        "bad header {'Authorization': 'Bearer hunter2'}",
        "the password is hunter2",
        "login(api_key='hunter2') failed",
        "cannot use hf_hunter2QxZkT9vLmN3pRs7WbYc",
    ],
)
def test_a_secret_in_an_error_is_not_copied(read, message):
    summary = read("HF_TOKEN=hunter2\n" + traceback(1, f"ValueError: {message}"))
    assert said(summary) == "RANK_DIED [1]"
    assert "hunter2" not in json.dumps(summary)


def test_an_ordinary_error_is_quoted_whole(read):
    message = "can't open '/data/shard-0007.tar' on cuda:0 (shapes 4x8 and [3, 5], 2.00 GiB)."
    assert message in read(traceback(1, f"OSError: {message}"))["verdict"]["evidence"]
