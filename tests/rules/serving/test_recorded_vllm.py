"""Scrapes and logs of vLLM 0.36.0, recorded under the loads of test_vllm_server.py."""

import pytest
from support.jobs import ROOT
from support.servers import said

from whyidle.pipeline import report_on

RECORDED = ROOT / "tests/recorded_vllm"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("batched.prom.gz", "COMPUTE_BOUND decode"),
        ("batched.log", "COMPUTE_BOUND decode"),
        ("reranker.prom.gz", "COMPUTE_BOUND prefill"),
        ("long_prefill.prom.gz", "COMPUTE_BOUND prefill"),
        ("preempted.prom.gz", "KV_CACHE_PRESSURE preemption"),
        ("preempted.log", "KV_CACHE_PRESSURE preemption"),
        ("stalled.prom.gz", "HANG"),
        ("stalled.log", "INCOMPLETE_DATA"),
    ],
)
def test_verdicts(name, expected):
    assert said(report_on(RECORDED / name))[0] == expected


def test_the_figures_are_the_clients_own():
    """The client sent 16 requests for 200 tokens, four at a time. They took 5,358 ms on average."""
    exact = report_on(RECORDED / "batched.prom.gz")["serving"]
    logged = report_on(RECORDED / "batched.log")["serving"]
    assert (exact["requests"], exact["generated_tokens"]) == (16, 3200)
    assert exact["e2e_ms"]["mean"] == pytest.approx(5358, rel=0.01)
    for name in ("generated_tokens", "decode_tokens_per_s", "batch_size"):
        assert logged[name] == pytest.approx(exact[name], rel=0.05)
