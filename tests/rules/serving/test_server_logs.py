"""The logs of vLLM and SGLang, as people paste them."""

import json
from datetime import datetime, timedelta
from functools import partial

import pytest
from support.servers import Engine, report_on_texts, said

START = datetime(2025, 12, 31, 23, 59, 30)  # So that the logs run into a new year.


@pytest.fixture
def report(tmp_path):
    return partial(report_on_texts, tmp_path)


def stamp(at_s, form="%m-%d %H:%M:%S"):
    return f"{START + timedelta(seconds=at_s):{form}}"


def vllm(at_s, running=16, waiting=0, cache=30.0, output=800.0, prompt=0.0, engine=0, more=""):
    return (
        f"INFO {stamp(at_s)} [loggers.py:257] Engine {engine:03}: Avg prompt throughput: {prompt} "
        f"tokens/s, Avg generation throughput: {output} tokens/s, Running: {running} reqs, "
        f"Waiting: {waiting} reqs, {more}GPU KV cache usage: {cache}%, Prefix cache hit rate: 9%\n"
    )


def v0(at_s, swapped=0, **state):
    line = vllm(at_s, **state).replace("[loggers.py:257] Engine 000:", "metrics.py:449]")
    line = line.replace("Waiting", f"Swapped: {swapped} reqs, Pending")
    return line.replace("Prefix cache hit rate: 9%", "CPU KV cache usage: 99.0%.")


def sglang(at_s, message, rank="TP0"):
    return f"[{stamp(at_s, '%Y-%m-%d %H:%M:%S')} {rank}] {message}\n"


def decode(running=16, waiting=0, usage="token usage: 0.30", output=800.0):
    return (
        f"Decode batch, #running-req: {running}, #token: 9000, {usage}, cuda graph: True, "
        f"gen throughput (token/s): {output}, #queue-req: {waiting}, "
    )


def prefill(running=0, waiting=0, tokens=8192):
    return (
        f"Prefill batch. #new-seq: 1, #new-token: {tokens}, #cached-token: 0, token usage: 0.10, "
        f"#running-req: {running}, #queue-req: {waiting}"
    )


def minute(line=vllm, **state):
    return "".join(line(at_s, **state) for at_s in range(10, 70, 10))


def figures(found, *names):
    return [found["serving"][name] for name in names]


@pytest.mark.parametrize("line", [vllm, v0])
@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, ["COMPUTE_BOUND decode"]),
        ({"prompt": 9000.0}, ["COMPUTE_BOUND"]),
        ({"prompt": 9000.0, "output": 0.0}, ["COMPUTE_BOUND prefill"]),
        ({"running": 1}, ["UNBATCHED", "COMPUTE_BOUND decode"]),
        ({"waiting": 3}, ["COMPUTE_BOUND decode"]),
        ({"waiting": 5}, ["QUEUE_BOUND"]),
        ({"waiting": 5, "cache": 97.0}, ["KV_CACHE_PRESSURE full", "QUEUE_BOUND"]),
        ({"output": 0.0}, ["HANG"]),
        ({"running": 0}, ["INCOMPLETE_DATA"]),
        ({"running": 0, "output": 0.0}, ["INCOMPLETE_DATA"]),
    ],
)
def test_verdicts(report, line, state, expected):
    assert said(report(minute(line, **state))) == expected


def test_the_figures_are_means_over_time(report):
    found = report(minute(waiting=8) + vllm(3600, waiting=8))
    names = "generated_tokens", "output_tokens_per_s", "decode_tokens_per_s", "duration_s"
    assert figures(found, *names) == [56_000, 800, 50, 3600]
    names = "batch_size", "concurrency", "admission_limit", "kv_cache_pct"
    assert figures(found, *names) == [16, 24, 16, 30]
    assert [gap["id"] for gap in found["not_measured"]] == ["latencies"]


def each_line(change):
    return lambda text: "".join(map(change, text.splitlines(keepends=True)))


PASTES = {
    "compose": each_line(lambda line: f"vllm-1  | {line}"),
    "kubectl": each_line(lambda line: f"[pod/llm-7/main] 2026-01-01T07:00:00.123456789Z {line}"),
    "ray": each_line(lambda line: f"\x1b[36m(Server pid=7, ip=10.0.0.2)\x1b[0m {line}"),
    "journal": each_line(lambda line: f"Jan 01 07:00:00 node python[7]: {line}"),
    "docker's file": each_line(lambda line: json.dumps({"log": line, "stream": "stdout"}) + "\n"),
    "wrapped": each_line(lambda line: f"{line[:105]}\n{line[105:150]}\n{line[150:]}"),
    "twice": each_line(lambda line: line * 2),
    "one line": lambda text: text.replace("\n", " "),
    "newest first": lambda text: "".join(reversed(text.splitlines(keepends=True))),
    "begun late": lambda text: text[text.index("] ") :],
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "far down": lambda text: (
        "| NVIDIA-SMI 550.54  Driver: 550 |\n" + f"{'x' * 999}\n" * 1100 + text
    ),
}


@pytest.mark.parametrize("paste", PASTES)
def test_a_paste_reads_as_the_clean_log_does(report, paste):
    first = "".join(vllm(10 * at, 16, 8 + at, output=800.0 + at) for at in range(6))
    second = "".join(sglang(at, decode(16, 8 + at)) for at in range(28, 34))
    for text in (first, second):
        assert report(PASTES[paste](text))["serving"] == report(text)["serving"]


def test_lines_with_no_time_give_rates_and_no_totals(report):
    found = report(each_line(lambda line: line.partition("] ")[2])(minute(running=1)))
    names = "output_tokens_per_s", "generated_tokens", "duration_s"
    assert (said(found)[0], figures(found, *names)) == ("UNBATCHED", [800, None, None])


def test_engines_add_up_while_they_run_together(report):
    names = "output_tokens_per_s", "concurrency", "batch_size"
    pods = [each_line(f"[pod/{name}/main] {{}}".format)(minute()) for name in "ab"]
    replicas = "".join(sglang(at, decode(), f"DP{n} TP{n}") for at in range(9) for n in (0, 1))
    for texts in ([minute() + minute(engine=1)], ["".join(pods)], pods, [replicas]):
        assert figures(report(*texts), *names) == [1600, 32, 16]
    restarted = "".join(f"(APIServer pid={at // 6}) {vllm(10 * at)}" for at in range(12))
    ranks = "".join(sglang(at, decode(), f"PP{n} TP0") for at in range(9) for n in (0, 1))
    for text in (restarted, ranks):
        assert figures(report(text), *names) == [800, 16, 16]


def test_a_long_prefill_is_no_hang_and_a_silent_engine_is(report):
    later = f"INFO {stamp(200)} [async_llm.py:1] Aborted request 7.\n"
    growing = minute() + vllm(70, cache=45.0, output=0.0)
    frozen = minute() + vllm(70, output=0.0)
    for text in (growing, growing + later, frozen):
        assert said(report(text)) == ["INCOMPLETE_DATA"]
    assert report(frozen + later)["verdict"]["kind"] == "HANG"
    assert "HANG" not in said(report(minute(output=0.0) + vllm(70)))


@pytest.mark.parametrize(
    ("working", "time_out"),
    [
        (vllm(0), "TimeoutError: RPC call to execute_model timed out.\n"),
        (sglang(0, decode()), sglang(300, "Watchdog timeout (self.watchdog_timeout=300)")),
    ],
)
def test_a_servers_own_time_out_is_a_hang_unless_it_went_on(report, working, time_out):
    assert said(report(working + time_out)) == ["HANG"]
    assert said(report(time_out + working)) == ["COMPUTE_BOUND decode"]


def test_preemptions_are_counted_once(report):
    retraction = "KV cache pool is full. Retract requests. #retracted_reqs: 2, #new_token_ratio: 1"
    warning = "WARNING 01-01 00:00:09 scheduler.py:1] total_num_cumulative_preemption={}\n"
    texts = {
        4: "".join(sglang(at, retraction, f"TP{n}") for at in (1, 1) for n in range(8)),
        12: minute(more="Preemptions: 2, "),
        51: minute(v0) + warning.format(1) + warning.format(51),
    }
    for preemptions, text in texts.items():
        found = report(text)
        assert said(found)[0] == "KV_CACHE_PRESSURE preemption"
        assert found["serving"]["preemptions"] == preemptions
    requests = 'INFO: 10.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK\n' * 200
    assert said(report(minute(v0) + warning.format(1) + requests)) == ["COMPUTE_BOUND decode"]


def test_sglangs_prefill_lines_and_pools(report):
    assert said(report(sglang(0, prefill()) + sglang(1, prefill()))) == ["COMPUTE_BOUND prefill"]
    hybrid = decode(8, 20, "full token usage: 0.2, mamba usage: 0.95, pre-allocated usage: 0.99")
    found = report("".join(sglang(at, prefill(2, 26)) + sglang(at, hybrid) * 3 for at in range(9)))
    assert said(found) == ["KV_CACHE_PRESSURE full", "QUEUE_BOUND"]
    names = "kv_cache_pct", "admission_limit", "output_tokens_per_s"
    assert figures(found, *names) == pytest.approx([95, 8, 800])


def test_sglangs_slow_steps_are_not_taken_for_a_silence(report):
    fast = "".join(sglang(at, decode()) for at in range(5))
    found = report(fast + sglang(12, decode(output=100.0)) + sglang(900, decode()))
    assert found["serving"]["generated_tokens"] == 6 * 800 + 8 * 100


def test_a_batch_jobs_queue_is_no_fault(report):
    assert said(report("Processed prompts:  2%\r" + minute(waiting=900))) == [
        "COMPUTE_BOUND decode"
    ]


def queue(lengths, server):
    if server == "vLLM":
        return "".join(vllm(10 * at, waiting=length) for at, length in enumerate(lengths))
    return "".join(sglang(10 * at, decode(waiting=length)) for at, length in enumerate(lengths))


@pytest.mark.parametrize("server", ["vLLM", "SGLang"])
@pytest.mark.parametrize(
    ("lengths", "more", "kind"),
    [
        ([900, 700, 700, 400, 100, 0], "", "COMPUTE_BOUND"),
        ([0, 900, 700, 400, 0, 800, 500, 200, 0], "", "COMPUTE_BOUND"),
        ([900, 700, 400, 100], 'INFO: "POST /generate HTTP/1.1" 200 OK', "QUEUE_BOUND"),
        ([90, 70, 80, 60, 50, 40], "", "QUEUE_BOUND"),
        ([0, 50, 0, 70, 0, 60, 0], "", "QUEUE_BOUND"),
        ([0, 30, 60, 90, 60, 30, 0], "", "QUEUE_BOUND"),
    ],
)
def test_a_queue_that_only_drains_is_a_batch_jobs(report, server, lengths, more, kind):
    assert report(queue(lengths, server) + more)["verdict"]["kind"] == kind


def test_a_login_in_the_models_url_is_left_out(report):
    found = report("Initializing a V1 LLM engine: model='s3://me:hunter2@store/m'\n" + minute())
    assert found["serving"]["model"] == "s3://store/m"


def test_what_is_not_read_is_named(report):
    cut = report(minute() + vllm(70).partition("Waiting")[0] + "Waiting: \n2026-01-01 restart\n")
    assert "1 garbled line" in [gap["what"] for gap in cut["not_measured"]]
    both = report(minute(), Engine().serve(10).page(4))
    assert both["serving"]["requests"] == 10
    assert "server_log" in [gap["id"] for gap in both["not_measured"]]
    with pytest.raises(ValueError, match="both SGLang and vLLM"):
        report(minute() + sglang(0, decode()))
    with pytest.raises(ValueError, match="neither"):
        report("Decode batch 3 of 9\n")
