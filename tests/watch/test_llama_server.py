"""`whyidle watch` on a real llama.cpp server, with a small model of random weights."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.jobs import ROOT, wait_until

SERVER = shutil.which("llama-server", path=f"{ROOT}/.venv/llama/bin:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not SERVER, reason="needs llama-server: run `make servers`")

SLOTS, WIDTH, LAYERS, ANSWER = 2, 512, 4, 60


def write_a_model(path):
    import gguf

    model, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    model.add_context_length(512)
    model.add_embedding_length(WIDTH)
    model.add_block_count(LAYERS)
    model.add_feed_forward_length(WIDTH)
    model.add_head_count(8)
    model.add_layer_norm_rms_eps(1e-5)
    words = [f"\u2581w{index}" for index in range(100)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    model.add_tokenizer_model("llama")
    model.add_token_list(tokens)
    model.add_token_scores([0.0] * len(tokens))
    model.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])
    shapes = {"token_embd": (len(tokens), WIDTH), "output": (len(tokens), WIDTH)}
    shapes["output_norm"] = (WIDTH,)
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}_norm": (WIDTH,) for name in ("attn", "ffn")}
        parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        shapes |= {f"blk.{layer}.{name}": (WIDTH, WIDTH) for name in parts}
    for name, shape in shapes.items():
        weights = random.normal(size=shape).astype("f")
        if name == "output":
            weights[: -len(words)] = 0  # So that it says only words, and no broken UTF-8.
        model.add_tensor(f"{name}.weight", weights)
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def ask(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        link.request("POST" if body else "GET", path, body and json.dumps(body))
        response = link.getresponse()
        return json.load(response) if response.status == 200 else None


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    model = tmp_path_factory.mktemp("model") / "random.gguf"
    write_a_model(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --parallel {SLOTS} --threads 1 --metrics --offline"
    server = subprocess.Popen([SERVER, "-m", model, *options.split()], stderr=subprocess.DEVNULL)

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError):
            return ask(port, "/health")

    try:
        wait_until(is_up)
        yield port
    finally:
        server.kill()
        server.wait()


def watched(project, port, *loads):
    """Each load is a number of clients, and the requests that each sends in turn."""
    url = f"http://127.0.0.1:{port}/metrics"
    words = "watch", "--metrics", url, "--out", "run", "--interval", "0.1"
    watch = project.start(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert "recording llama.cpp" in watch.stderr.readline()
    request = {"prompt": "hello there", "n_predict": ANSWER, "temperature": 0}
    answers = []
    for clients, each in loads:
        with ThreadPoolExecutor(clients) as pool:
            answers += pool.map(lambda _: ask(port, "/completion", request), range(clients * each))
    watch.terminate()
    print(watch.communicate()[0])
    assert watch.returncode == 0
    return project.summary(), [answer["timings"] for answer in answers]


def test_one_client_is_unbatched_and_the_counts_are_the_servers_own(project, port):
    summary, timings = watched(project, port, (1, 30))
    assert summary["verdict"]["kind"] == "UNBATCHED"
    assert summary["serving"]["generated_tokens"] == 30 * ANSWER
    rate = 1000 * 30 * ANSWER / sum(each["predicted_ms"] for each in timings)
    assert summary["serving"]["decode_tokens_per_s"] == pytest.approx(rate, rel=0.05)


def test_clients_past_the_slots_are_queue_bound(project, port):
    summary, _ = watched(project, port, (1, 15), (8, 8))
    serving = summary["serving"]
    assert summary["verdict"]["kind"] == "QUEUE_BOUND"
    assert 1 <= serving["admission_limit"] <= SLOTS
    alone, *_, crowded = serving["by_concurrency"]
    assert alone["concurrency"] == 1 and crowded["token_ms"] > alone["token_ms"]
