"""vLLM's own API server, scheduler, metrics and log, with a sleep in place of its GPU workers."""

import contextlib
import http.client
import json
import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace

import pytest
from support.jobs import ROOT
from support.servers import said

from whyidle.pipeline import report_on

VLLM = ROOT / ".venv/vllm/bin/vllm"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not VLLM.exists(), reason="needs vLLM: run `make servers`"),
]

SLOTS = 8
WORDS = [f"w{index}" for index in range(1000)]
OPTIONS = (
    f"--host 127.0.0.1 --served-model-name stand-in --max-num-seqs {SLOTS} --enforce-eager "
    "--max-num-batched-tokens 512 --block-size 32 --num-gpu-blocks-override 850 "
    "--no-async-scheduling --no-enable-prefix-caching "
    "--distributed-executor-backend sleeping_executor.SleepingExecutor"
)


def write_a_model(folder):
    """Write a configuration and a tokenizer. No weights are read."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float32"}
    config |= {"max_position_embeddings": 26_000, "vocab_size": len(WORDS)}
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    write_a_model(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    started = SimpleNamespace(port=port, log=folder / "server.log", stall=folder / "stall")
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "tests/support/vllm_stand_in"),
        "STALL": str(started.stall),
        "VLLM_HOST_IP": "127.0.0.1",  # Or it finds its own address by way of an outside one.
        "VLLM_CACHE_ROOT": str(VLLM.parents[1] / "cache"),
        "VLLM_LOG_STATS_INTERVAL": "2",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
    }
    command = [VLLM, "serve", folder, "--port", str(port), *OPTIONS.split()]
    with started.log.open("w") as log:
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        while "Application startup complete" not in started.log.read_text():
            assert process.poll() is None, started.log.read_text()
            time.sleep(0.5)
        ask(started, 10, 2)
        yield started
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ask(server, prompt_length, output_length, after_s=0):
    """Return the time that one request takes, in milliseconds."""
    time.sleep(after_s)
    body = {"prompt": "w5 " * prompt_length, "max_tokens": output_length}
    began_s = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 600)) as link:
        headers = {"Content-Type": "application/json"}
        link.request("POST", "/v1/completions", json.dumps(body), headers)
        assert json.load(link.getresponse())["usage"]["completion_tokens"] == output_length
    return 1000 * (time.monotonic() - began_s)


def load(server, clients, count, *lengths):
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda _: ask(server, *lengths), range(count)))


@contextlib.contextmanager
def watched(project, server):
    """Yield an object that afterwards has the report on the `metrics`, and the `log`'s path."""
    url = f"http://127.0.0.1:{server.port}/metrics"
    words = "watch", "--metrics", url, "--out", "run", "--interval", "1"
    watch = project.start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert "recording vLLM" in watch.stderr.readline()
    logged_bytes = server.log.stat().st_size
    seen = SimpleNamespace()
    try:
        yield seen
        time.sleep(2.5)  # For one more line of the log.
    finally:
        watch.terminate()
        print(watch.communicate()[0])
    seen.log = project.path / "server.log"
    seen.log.write_bytes(server.log.read_bytes()[logged_bytes:])
    seen.metrics = project.summary()


def test_the_figures_are_the_clients_own(project, server):
    with watched(project, server) as seen:
        times_ms = load(server, 4, 16, 20, 200)
    exact = seen.metrics["serving"]
    logged = report_on(seen.log)
    assert said(seen.metrics) == said(logged) == ["COMPUTE_BOUND decode"]
    assert (exact["requests"], exact["generated_tokens"], exact["prompt_length"]) == (16, 3200, 20)
    assert exact["e2e_ms"]["mean"] == pytest.approx(fmean(times_ms), rel=0.05)
    for name in ("generated_tokens", "decode_tokens_per_s", "batch_size"):
        assert logged["serving"][name] == pytest.approx(exact[name], rel=0.15)


def test_clients_past_the_slots_are_queue_bound(project, server):
    with watched(project, server) as seen:
        load(server, 3 * SLOTS, 6 * SLOTS, 20, 80)
    for found in (seen.metrics, report_on(seen.log)):
        assert (said(found)[0], found["serving"]["admission_limit"]) == ("QUEUE_BOUND", SLOTS)


def test_a_wait_for_the_step_under_way_is_not_tokenizing(project, server):
    arrivals = random.Random(0)
    with watched(project, server) as seen, ThreadPoolExecutor(60) as pool:
        list(pool.map(lambda _: ask(server, 200, 1, arrivals.uniform(0, 20)), range(60)))
    assert seen.metrics["serving"]["phases_s"]["other"] > 0
    assert said(seen.metrics) == ["COMPUTE_BOUND prefill"]


def test_a_long_prefill_is_no_hang(project, server):
    with ThreadPoolExecutor() as pool, watched(project, server) as seen:
        pool.submit(ask, server, 25_900, 1)
        time.sleep(21)
    assert said(seen.metrics) == ["COMPUTE_BOUND prefill"]


def test_preemptions_are_in_the_metrics_and_in_the_log(project, server):
    with watched(project, server) as seen:
        load(server, SLOTS, SLOTS, 3300, 200)
    assert "KV_CACHE_PRESSURE preemption" in said(seen.metrics)
    assert report_on(seen.log)["serving"]["preemptions"] == seen.metrics["serving"]["preemptions"]


def test_a_stalled_engine_is_a_hang(project, server):
    with ThreadPoolExecutor() as pool:
        try:
            with watched(project, server) as seen:
                pool.submit(load, server, 4, 4, 20, 400)
                time.sleep(5)
                server.stall.touch()
                time.sleep(22)
        finally:
            server.stall.unlink(missing_ok=True)
    assert said(seen.metrics)[0] == "HANG"
    # It went silent, and nothing dates the log's end.
    assert said(report_on(seen.log)) == ["INCOMPLETE_DATA"]
