"""Damaged files of servers, stopped jobs, profilers' tables and summaries."""

import json
import pickle
import shutil

import pytest
from support import flights, samples
from support.fuzz import damaged, fuzz, with_an_odd_value
from support.jobs import ROOT
from support.servers import Engine
from support.tables import Profile

LIGHTNING = """FIT Profiler Report

Action\t|  Mean duration (s)\t|Num calls\t|  Total time (s)\t|  Percentage %\t|
Total\t|  -\t|_\t|  101.0\t|  100 %\t|
run_training_epoch\t|  50.0\t|2\t|  100.0\t|  99.0\t|
run_training_batch\t|  0.5\t|100\t|  50.0\t|  49.5\t|
get_train_batch\t|  0.4\t|102\t|  40.8\t|  40.4\t|
Profile stats for: [Strategy]DDPStrategy.training_step rank: 0
   900 function calls (800 primitive calls) in 50.000 seconds
"""


def key_averages():
    return Profile().model(200, 50).loader(4, 200).steps(4, 300).text()


def failed_job():
    crash = flights.traceback(2, "ValueError: bad batch") + flights.torchrun(2, 1, stopped=[0, 1])
    return flights.timeouts([0, 1, 3]) + flights.dump_signal(2, 56, 56) + crash


def scrapes():
    engine = Engine()
    return "".join(engine.serve(40, queue_s=2).page(4, 6, at_s=at_s) for at_s in (0, 10, 20))


def server_log():
    return (ROOT / "tests/recorded_vllm/preempted.log").read_text()


@pytest.mark.parametrize("text", [key_averages, LIGHTNING.strip, failed_job, scrapes, server_log])
def test_a_damaged_text(tmp_path, text):
    (tmp_path / "job.out").write_text(text())
    fuzz(tmp_path / "job.out", 20)


@pytest.mark.parametrize("sample", [samples.profiler_table, samples.load_generator])
def test_a_damaged_export(tmp_path, sample):
    sample(tmp_path)
    fuzz(next(tmp_path.iterdir()), 20)


def test_a_benchmark_with_an_odd_value(tmp_path):
    samples.load_generator(tmp_path)
    path = tmp_path / "results.jsonl"
    path.write_text(f"[{','.join(path.read_text().splitlines())}]")
    fuzz(path, 20, with_an_odd_value)


def pickle_with_an_odd_value(data, rng):
    text = json.dumps(pickle.loads(data))
    return pickle.dumps(json.loads(with_an_odd_value(text, rng)))


@pytest.mark.parametrize("damage", [damaged, pickle_with_an_odd_value])
def test_one_damaged_dump_among_others(tmp_path, damage):
    samples.dumps(tmp_path)
    first, *others = sorted(tmp_path.iterdir())
    fuzz(first, 20, damage, others)


@pytest.mark.parametrize("sample", samples.KINDS)
def test_a_summary_with_an_odd_value(tmp_path, sample):
    report = sample(tmp_path).report
    (tmp_path / "summary.json").write_text(json.dumps(report))
    fuzz(tmp_path / "summary.json", 3, with_an_odd_value)


def test_tracemls_summary_with_an_odd_value(tmp_path):
    shutil.copy(ROOT / "tests/data/traceml-0.5.0-summary.json", tmp_path)
    fuzz(next(tmp_path.iterdir()), 10, with_an_odd_value)
