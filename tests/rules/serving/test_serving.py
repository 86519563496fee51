"""Servers' metrics, saved or watched, and load generators' results."""

import json
import re
import socket
import subprocess
import threading
import time
from functools import partial

import pytest
from support.corpus import CORPUS, entries, needs_the_corpus
from support.servers import NAMES, Engine, reply, report_on_texts, said, serving

from whyidle.compare.verdict import compare
from whyidle.launch.samplers import server
from whyidle.pipeline import report_on
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.report.cost import priced


@pytest.fixture
def report(tmp_path):
    return partial(report_on_texts, tmp_path)


@needs_the_corpus
@pytest.mark.parametrize("entry", entries("logs/vllm"), ids=lambda entry: entry["file"])
def test_the_corpus_gives_its_manifests_figures(entry):
    found, figures = report_on(CORPUS / entry["file"])["serving"], entry["figures"]
    if run := figures.get("first_run"):
        assert (found["requests"], found["duration_s"]) == (run["completed"], run["duration"])
        assert found["output_tokens_per_s"] == run["output_throughput"]
        assert found["ttft_ms"]["median"] == pytest.approx(1000 * run["median_ttft"])
        assert found["decode_tokens_per_s"] == pytest.approx(1 / run["median_tpot"])
        return
    assert found["generated_tokens"] == figures["generation_tokens_total"]
    assert found["requests"] == figures["e2e_request_latency"]["count"]
    assert found["kv_cache_pct"] == 100 * figures["kv_cache_usage_perc"]
    assert found["preemptions"] == figures["num_preemptions_total"]
    means_ms = {
        "request_queue_time": found["queue_ms"]["mean"],
        "time_to_first_token": found["ttft_ms"]["mean"],
        "e2e_request_latency": found["e2e_ms"]["mean"],
        "request_prefill_time": 1000 * found["phases_s"]["prefill"] / found["requests"],
        "request_decode_time": 1000 * found["phases_s"]["decode"] / found["requests"],
    }
    for name, mean_ms in means_ms.items():
        assert mean_ms == pytest.approx(1000 * figures[name]["mean_s"], rel=1e-3, abs=1e-3), name


@pytest.mark.parametrize("dialect", NAMES)
def test_two_scrapes_give_what_happened_between_them(report, dialect):
    engine = Engine(dialect).serve(1000)
    before = engine.page(4, 12)
    after = engine.serve(50, queue_s=3).page(4, 12, cache=0.5)
    for found in (report(before, after), report(after, before), report(before + after)):
        figures = found["serving"]
        assert said(found) == ["QUEUE_BOUND", "COMPUTE_BOUND decode"]
        assert (figures["requests"], figures["generated_tokens"]) == (50, 5050)
        assert (figures["admission_limit"], figures["kv_cache_pct"]) == (4, 50)
        assert figures["decode_tokens_per_s"] == pytest.approx(100)
        assert figures["queue_ms"]["mean"] == pytest.approx(3000)
        assert figures["queue_ms"]["bounds"]["p99"] == [1000, 5000]
        assert "1,000-5,000" in render_text(found, Style())


def test_a_percentile_past_the_last_bucket_has_no_upper_bound(report):
    found = report(Engine().serve(10, queue_s=60).page())
    assert found["serving"]["e2e_ms"]["bounds"]["median"] == [5000, None]
    assert "over 5,000" in render_text(found, Style())


@pytest.mark.parametrize(
    ("load", "gauges", "expected"),
    [
        ({}, (1, 0, 0.01), ["UNBATCHED", "COMPUTE_BOUND decode"]),
        ({}, (30, 0, 0.5), ["COMPUTE_BOUND decode"]),
        ({"prefill_s": 3}, (30, 0, 0.5), ["COMPUTE_BOUND prefill"]),
        ({"front_s": 1}, (30, 0, 0.5), ["INPUT_BOUND tokenizer", "COMPUTE_BOUND decode"]),
        ({"queue_s": 2}, (8, 20, 0.98), ["KV_CACHE_PRESSURE full", "QUEUE_BOUND"]),
        ({"queue_s": 2}, (1, 5, 0.1), ["QUEUE_BOUND", "UNBATCHED"]),
    ],
)
def test_verdicts(report, load, gauges, expected):
    engine = Engine()
    found = report("".join(engine.serve(20, **load).page(*gauges, at_s=s) for s in range(5)))
    assert said(found)[:2] == expected


def test_preemptions_are_pressure_and_an_idle_server_has_no_fault(report):
    engine = Engine().serve(100)
    idle = engine.page()
    assert said(report(idle, idle)) == ["INCOMPLETE_DATA"]
    engine.serve(100).preemptions = 7
    assert said(report(idle, engine.page()))[0] == "KV_CACHE_PRESSURE preemption"


def test_latency_against_concurrency_shows_the_knee(report):
    engine, pages = Engine(), []
    for clients in (1, 2, 4, 8, 32):
        for _ in range(6):
            running = min(clients, 4)
            engine.serve(running, queue_s=clients / running - 1)
            pages.append(engine.page(running, clients - running, at_s=len(pages)))
    found = report("".join(pages))
    levels = found["serving"]["by_concurrency"]
    assert [round(each["token_ms"]) for each in levels] == [10, 10, 10, 20, 79]
    assert said(found)[0] == "QUEUE_BOUND" and "at most 4 at once" in found["verdict"]["fix"]


def benchmark(clients, tokens_per_s, answer=100):
    e2e_ms = 1000 * clients * answer / tokens_per_s
    return json.dumps(
        {
            **{"max_concurrency": clients, "request_rate": "inf", "completed": 50},
            **{"duration": 50 * answer / tokens_per_s, "output_throughput": tokens_per_s},
            **{"total_input_tokens": 1000, "total_output_tokens": 50 * answer},
            **{"mean_ttft_ms": 50, "ttfts": [0.05, 0.05], "mean_e2el_ms": e2e_ms},
            "mean_tpot_ms": (e2e_ms - 50) / (answer - 1),
        }
    )


def test_a_sweep_of_benchmarks_in_any_arrangement(report):
    runs = [benchmark(*its) for its in ((1, 100), (4, 390), (8, 700), (32, 720))]
    assert said(report(runs[0]))[0] == "UNBATCHED"
    for found in (report(*runs), report("\r\n".join(runs)), report(f"[{','.join(runs)}]")):
        assert (said(found)[0], found["serving"]["admission_limit"]) == ("QUEUE_BOUND", 8)
        assert found["serving"]["ttft_ms"]["p95"] == pytest.approx(50)
    assert "QUEUE_BOUND" not in said(report(*runs[:3]))


def test_compare_goes_by_the_token(report):
    before = priced(report(benchmark(8, 500)), 3.6)
    assert before["cost"]["per_million_tokens"] == pytest.approx(2)
    faster = compare([before], [report(benchmark(8, 1000))], None)
    assert (faster["verdict"], faster["per"], faster["speedup"]) == (
        "IMPROVEMENT",
        "token",
        pytest.approx(2),
    )
    shorter = compare([before], [report(benchmark(8, 600, answer=20))], 5)
    assert (shorter["verdict"], shorter["gate"]["result"]) == ("INCONCLUSIVE", "inconclusive")
    assert any("Answer lengths differ" in warning for warning in shorter["warnings"])
    crowded = compare([before], [report(benchmark(32, 1000))], None)
    assert any("Concurrency differs" in warning for warning in crowded["warnings"])
    scrapes = (report(Engine().serve(9, queue_s=wait_s).page()) for wait_s in (1.05, 0))
    assert compare(*([each] for each in scrapes), None)["speedup"] == pytest.approx(2)


def test_files_as_people_save_them_read_the_same(report):
    page = Engine().serve(10).page(2, 1)
    expected = report(page)["serving"]
    for text in (page.replace("\n", "\r\n").encode("utf-16"), f"$ curl x\n{page}vllm:prompt_tok"):
        assert report(text)["serving"] == expected


def test_watch_survives_a_restart_an_error_and_nan(project):
    old, new, is_over, asked = Engine().serve(500), Engine(started=2000), threading.Event(), []
    pages = [old.page(2), old.serve(10).page(2), None]
    pages.append(old.serve(10).page(2, cache="NaN").replace("} 52520", "} NaN"))
    pages += [old.serve(10).page(2), None, new.serve(600).page(2), new.serve(5).page(2)]

    def answer(handler):
        asked.append((handler.path, handler.headers["Authorization"]))
        page = pages[min(len(asked), len(pages)) - 1]
        reply(handler, page or "", 200 if page else 503)
        if len(asked) > len(pages):
            is_over.set()

    with serving(answer) as url:
        words = (
            "--metrics",
            url.replace("//", "//me:hunter2@"),
            "--interval",
            "0.01",
            "--out",
            "run",
        )
        watch = project.start("watch", *words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert is_over.wait(300)
        watch.send_signal(2)
        text, said_meanwhile = watch.communicate()
    summary = project.summary()
    assert watch.returncode == 0 and "watched vLLM" in text
    assert set(asked) == {("/metrics", "Basic bWU6aHVudGVyMg==")}
    assert "hunter2" not in said_meanwhile + json.dumps(summary)
    assert (summary["serving"]["requests"], summary["serving"]["generated_tokens"]) == (635, 64135)
    gaps = {gap["what"] for gap in summary["not_measured"]}
    assert {"2 failed scrapes", "requests just before 1 restart"} <= gaps
    assert report_on(project.path / "run") == summary
    assert report_on(project.path / "run/final_summary.json") == summary
    assert "tokens/s" in project.whyidle("compare", "run", "run/final_summary.json").stdout


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (None, "Connection refused"),
        (lambda h: reply(h, "<html>vllm</html>"), "not the metrics of"),
        (lambda h: reply(h, "node_load1 0.5\n"), "not the metrics of"),
        (lambda h: reply(h, "", 404), "HTTP status 404"),
        (lambda h: reply(h, "", 302, Location="/elsewhere"), "redirects are not followed"),
        (lambda h: reply(h, Engine().page(), **{"Content-Length": 99999}), "cut short"),
        (lambda h: h.wfile.write(b"SSH-2.0\r\n"), "no proper HTTP"),
    ],
)
def test_an_address_with_no_metrics_gets_one_line(project, answer, cause):
    with serving(answer) as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url if answer else f"127.0.0.1:{closed.getsockname()[1]}"
        result = project.whyidle("watch", "--metrics", url)
    assert (result.returncode, result.stdout, list(project.path.iterdir())) == (2, "", [])
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_server_that_drips_its_answer_times_out(monkeypatch):
    def drip(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not is_over.is_set():
            handler.wfile.write(b"#")
            time.sleep(0.01)

    is_over = threading.Event()
    monkeypatch.setattr(server, "TIMEOUT_S", 0.2)
    with serving(drip) as url, pytest.raises(server.ScrapeError, match="no answer"):
        try:
            server.Endpoint(url).scrape()
        finally:
            is_over.set()


def test_a_queue_that_has_only_just_grown_is_no_slow_tokenizer(report):
    engine = Engine()
    before = engine.page(at_s=0)
    after = engine.serve(20).page(8, 52, at_s=5)
    after = re.sub(r"(first_token_seconds_sum\S+) \S+", r"\1 200", after)
    assert said(report(before + after)) == ["QUEUE_BOUND", "COMPUTE_BOUND decode"]


def test_every_replica_of_sglang_counts_and_a_late_counter_starts_at_zero(report):
    def replicas(page):
        first = page.replace("model_name", 'dp_rank="0",model_name')
        second = first.replace('dp_rank="0"', 'dp_rank="1"').replace('tp_rank="', 'tp_rank="1')
        return first + second.partition("1000\n")[2]

    engine = Engine("sglang").serve(10)
    before, after = replicas(engine.page(4)), replicas(engine.serve(10).page(4))
    found = report(before, after + "sglang:num_retracted_requests_total 7\n")["serving"]
    assert (found["requests"], found["concurrency"], found["preemptions"]) == (20, 8, 7)


def test_running_requests_with_no_token_are_a_hang(report):
    engine = Engine().serve(10)
    for gauges in ((16, 0), (0, 16)):
        assert said(report(*(engine.page(*gauges, at_s=at) for at in (0, 60))))[0] == "HANG"


def test_a_growing_cache_is_a_long_prefill_until_it_stops(report):
    engine = Engine().serve(10)
    growing = "".join(engine.page(1, cache=at / 100, at_s=at) for at in range(0, 31, 5))
    assert said(report(growing)) == ["COMPUTE_BOUND prefill"]
    assert said(report(growing + engine.page(1, cache=0.3, at_s=55))) == ["HANG"]


@pytest.mark.parametrize(
    ("loads", "cpu_s", "is_blamed"),
    [
        ([(100, 2, 1.5)], None, False),  # Each waits for a step like its own.
        ([(97, 0.05, 0.9), (3, 4, 0.9)], None, False),  # Short ones wait for the long ones.
        ([(100, 0.05, 1)], None, True),
        ([(100, 0.05, 1)], 2, False),  # The API server did next to no work.
        ([(100, 0.05, 1)], 9, True),  # It is never idle, so requests queue for it.
    ],
)
def test_only_time_that_no_step_explains_is_tokenizing(report, loads, cpu_s, is_blamed):
    engine = Engine()
    pages = [engine.page(4, at_s=0)]
    for count, prefill_s, front_s in loads:
        engine.serve(count, prefill_s=prefill_s, front_s=front_s)
    pages.append(engine.page(4, at_s=10))
    if cpu_s:
        pages[0] += "process_cpu_seconds_total 500\n"
        pages[1] += f"process_cpu_seconds_total {500 + cpu_s}\n"
    found = report(*pages)
    assert ("INPUT_BOUND tokenizer" in said(found)) == is_blamed
    total_ms = 1000 * sum(found["serving"]["phases_s"].values())
    assert total_ms == pytest.approx(100 * found["serving"]["e2e_ms"]["mean"])


@pytest.mark.parametrize("total", ['priority="",', ""])
def test_sglangs_priorities_repeat_its_gauges_and_split_its_counters(report, total):
    def labelled(page, label):
        return page.replace("model_name", f"{label}model_name").partition("1000\n")[2]

    page = labelled(Engine("sglang").serve(10).page(6, 3), total)
    page += labelled(Engine("sglang").serve(30).page(4, 1), 'priority="5",')
    found = report(page)["serving"]
    assert (found["requests"], found["generated_tokens"], found["concurrency"]) == (40, 4040, 9)


@pytest.mark.parametrize(("label", "phase"), [("true", "prefill"), ("false", "other")])
def test_sglangs_first_token_ends_prefill_only_if_answers_stream(report, label, phase):
    page = Engine("sglang").serve(10).page(4).replace("{", f'{{is_streaming="{label}",')
    assert phase in report(page)["serving"]["phases_s"]


@pytest.mark.parametrize(
    ("changes", "doubt"),
    [
        ({"mean_tpot_ms": 31}, "time per output token"),
        ({"mean_tpot_ms": 8}, "time per output token"),
        ({"mean_tpot_ms": 31, "mean_e2el_ms": None}, "time per output token"),
        ({"mean_tpot_ms": None}, None),
        ({"output_throughput": 62.5}, "counts give 500"),
        ({"mean_e2el_ms": None, "mean_e2el": 1600}, "longer than the whole run"),
    ],
)
def test_a_benchmarks_parts_add_up_to_its_whole(report, changes, doubt):
    found = report(json.dumps(json.loads(benchmark(8, 500)) | changes))
    figures = found["serving"]
    assert figures["phases_s"] == pytest.approx({"first_token": 2.5, "decode": 77.5})
    assert figures["decode_tokens_per_s"] == pytest.approx(99 / 1.55)
    assert figures["output_tokens_per_s"] == 500
    doubts = [gap["why"] for gap in found["not_measured"] if gap["id"] == "disagreeing_fields"]
    assert [doubt in why for why in doubts] == [True] * bool(doubt)


def test_medians_do_not_lower_a_benchmarks_clients(report):
    run = {
        name: value for name, value in json.loads(benchmark(8, 500)).items() if "_ms" not in name
    }
    found = report(json.dumps(run | {"median_ttft": 0.2, "median_e2el": 0.8, "median_tpot": 0.012}))
    assert (found["serving"]["concurrency"], found["serving"]["decode_tokens_per_s"]) == (8, None)
    assert found["serving"]["phases_s"] == pytest.approx({"first_token": 10, "decode": 30})


def test_a_benchmarks_failures_and_fixed_rate_count(report):
    run = json.loads(benchmark(8, 500))
    failing = report(json.dumps({**run, "num_prompts": 100}))
    assert said(failing)[0] == "FAILING"
    assert compare([report(json.dumps(run))], [failing], 5)["gate"]["result"] == "failed"
    paced = {**run, "request_rate": 5, "max_concurrency": 128}
    sides = [report(json.dumps({**paced, "mean_e2el_ms": ms})) for ms in (1600, 3200)]
    assert sides[0]["serving"]["concurrency"] == pytest.approx(8)
    assert compare(sides[:1], sides[1:], None)["speedup"] == pytest.approx(0.5)


def test_scrapes_of_two_models_are_not_subtracted(report):
    page = Engine().serve(10).page()
    with pytest.raises(ValueError, match="report on each alone"):
        report(page, page.replace('"m"', '"other"'))
