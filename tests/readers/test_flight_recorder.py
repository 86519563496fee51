"""Dumps of PyTorch's flight recorder: made up in NCCL's layout, and real ones from gloo."""

import contextlib
import gzip
import json
import os
import pickle
import zipfile
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import endings, flights
from support.cluster import Cluster

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.model.run import Run
from whyidle.pipeline import diagnose, report_on
from whyidle.read_sources import read_sources
from whyidle.readers import json_values
from whyidle.readers.post_mortem import dumps, plain_pickle
from whyidle.render.style import Style
from whyidle.render.text import render_text

LINE = "/job/train.py:40"


@pytest.fixture
def judge(tmp_path):
    def judge(recorders, *more, name="nccl_trace_rank_{}", **options):
        for recorder in recorders:
            (tmp_path / name.format(recorder.rank)).write_bytes(recorder.dump(**options))
        summary = report_on(tmp_path, *more)
        json.dumps(summary, allow_nan=False)
        assert render_text(summary, Style()).startswith("whyidle: ")
        return summary["verdict"] | {"gaps": [gap["id"] for gap in summary["not_measured"]]}

    return judge


def said(verdict):
    return verdict["kind"], verdict["cause"], verdict["ranks"]


def waiting_for(late, size=4):
    ranks = flights.job(size)
    for recorder in ranks:
        if recorder.rank not in late:
            recorder.call(done=False).call("broadcast", done=False, line=41)
    return ranks


@pytest.mark.parametrize("layout", ["pickle", "resaved", "json", "2.3", "active"])
@pytest.mark.parametrize("buffer_size", [3, 2000])
def test_the_rank_that_never_arrived_is_named(judge, layout, buffer_size):
    verdict = judge(waiting_for([2]), layout=layout, buffer_size=buffer_size)
    assert said(verdict) == ("HANG", None, [2])
    assert (
        "Rank 2 never reached it. Ranks 0-1, 3 waited for it in all_reduce #6"
        in (verdict["evidence"])
    )
    assert verdict["where"] == (None if layout == "json" else LINE)


@pytest.mark.parametrize("name", ["{}", "trace_{}.pkl", "job771-rank{}-try2", "fr.{}.8812.bin"])
def test_the_rank_is_found_in_any_name(judge, name):
    assert judge(waiting_for([1]), name=name)["rank"] == 1


def test_names_without_ranks_blame_the_file(judge):
    verdict = judge(waiting_for([1]), name="pid_4410{}")
    assert said(verdict) == ("HANG", None, None)
    assert "wrote pid_44101" in verdict["evidence"]


def test_a_rank_with_no_dump_is_suspected_but_not_a_whole_node(judge, tmp_path):
    ranks = waiting_for([7], size=8)
    assert said(judge(ranks[:4])) == ("HANG", None, None)
    verdict = judge(ranks[:7])
    assert said(verdict) == ("HANG", None, [7])
    assert "most likely" in verdict["evidence"]


def test_a_dump_from_an_earlier_job_is_left_out(judge):
    ranks = waiting_for([])
    ranks[2] = flights.Recorder(2, {"0": range(4)}, began_s=1_600_000_000)
    for _ in range(6):
        ranks[2].call("all_gather")
    verdict = judge(ranks)
    assert said(verdict) == ("HANG", None, [2])
    assert "other_attempts" in verdict["gaps"]


def test_if_all_arrived_the_network_is_suspect(judge):
    verdict = judge(waiting_for([]))
    assert (*said(verdict), verdict["where"]) == ("HANG", "network", None, LINE)


def test_a_rank_that_arrived_after_the_time_out_is_late(judge):
    ranks = waiting_for([3])
    ranks[3].now_s += flights.TIMEOUT_S
    ranks[3].call(done=False)
    assert said(judge(ranks)) == ("HANG", None, [3])


@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize(
    ("stray", "words"),
    [
        ({"name": "all_gather"}, "all_gather #6"),
        ({"size": 9}, "9 Float elements"),
        ({"dtype": "Half"}, "8 Half elements"),
    ],
)
def test_a_mismatch_names_the_stray_and_its_line(judge, stray, words, done):
    ranks = waiting_for([1])
    ranks[1].call(done=done, line=55, **stray)
    verdict = judge(ranks)
    assert (*said(verdict), verdict["where"]) == ("HANG", "mismatch", [1], "/job/train.py:55")
    assert words in verdict["evidence"]


def test_sizes_may_differ_in_an_all_to_all(judge):
    ranks = [each.call("all_to_all", done=False, size=each.rank + 1) for each in flights.job(3)]
    assert judge(ranks)["cause"] == "network"


@pytest.mark.parametrize("has_dumped", [True, False])
def test_waits_are_followed_through_other_groups(judge, has_dumped):
    ranks = flights.job(4, g1=[0, 1], g2=[2, 3], g3=[0, 2], g4=[1, 3])
    ranks[2].call(group="2", done=False).call(group="3", done=False)
    ranks[0].call(group="1").call(group="3", done=False)
    ranks[1].call(group="1").call(group="4", done=False)
    assert said(judge(ranks[: 3 + has_dumped])) == ("HANG", None, [3])


def test_late_ranks_in_separate_groups_are_all_named(judge):
    ranks = flights.job(4, g1=[0, 1], g2=[2, 3])
    ranks[0].call(group="1", done=False)
    ranks[2].call(group="2", done=False)
    assert said(judge(ranks)) == ("HANG", None, [1, 3])


@pytest.mark.parametrize("layout", ["pickle", "active"])
def test_a_gpu_that_stopped_reporting_is_no_deadlock(judge, layout):
    ranks = flights.job(2, g1=[0, 1])
    ranks[0].call().call().call(group="1", done=False).call(done=False)
    ranks[1].call(done=False).call(done=False)
    assert said(judge(ranks, layout=layout)) == ("HANG", "network", [1])


def test_groups_used_in_different_orders_are_a_mismatch(judge):
    ranks = flights.job(3, g1=range(3))
    for recorder, order in zip(ranks, ["01", "10", "01"], strict=True):
        for group in order:
            recorder.call(group=group, done=False)
    assert said(judge(ranks)) == ("HANG", "mismatch", [1])


@pytest.mark.parametrize("layout", ["pickle", "active"])
def test_a_pipeline_is_followed_to_the_stage_that_never_sent(judge, layout):
    ranks = flights.job(6, g1=[1, 3, 5])
    ranks[1].batch(["send 0->1"], "1")
    ranks[3].batch(["recv 1<-0", "send 1->2"], "1").batch(["recv 1<-0"], "1", done=False)
    ranks[5].batch(["recv 2<-1"], "1").call("recv 2<-1", "1", done=False)
    assert said(judge(ranks, layout=layout)) == ("HANG", None, [1])


@pytest.mark.parametrize(
    ("other", "size", "cause"),
    [("recv 1<-0", 8, "network"), ("recv 1<-0", 9, "mismatch"), ("send 1->0", 8, "mismatch")],
)
def test_a_send_is_matched_with_its_receive(judge, other, size, cause):
    ranks = flights.job(2)
    ranks[0].call("send 0->1", done=False)
    ranks[1].call(other, done=False, size=size)
    assert said(judge(ranks)) == ("HANG", cause, None)


def test_dumps_of_a_job_that_ended_well_are_no_hang(judge):
    ranks = flights.job(2)
    ranks[0].batch(["send 0->1"])
    ranks[1].batch(["recv 1<-0"])
    assert judge(ranks)["kind"] == "INCOMPLETE_DATA"


def test_a_log_speaks_for_a_rank_with_no_dump(judge, tmp_path):
    (tmp_path / "slurm-1.out").write_text(flights.timeouts([3], seq=6))
    assert said(judge(waiting_for([])[:3])) == ("HANG", "network", None)


def test_dumps_alone_do_not_prove_that_a_call_in_flight_is_stuck(judge, tmp_path):
    ranks = waiting_for([3])
    assert "only if" in judge(ranks)["headline"]
    (tmp_path / "log").write_text(flights.timeouts([0], seq=6))
    assert "timed out" in judge(ranks)["headline"]
    (tmp_path / "log").unlink()
    ranks[3].now_s += flights.TIMEOUT_S
    ranks[3].call(done=False)
    assert judge(ranks)["headline"] == "all_reduce did not finish."


@pytest.mark.parametrize("size", [2, 8])
def test_dumps_between_which_the_job_went_on_are_no_hang(judge, size):
    ranks = flights.job(size)
    for recorder in ranks:
        for _ in range(3 * recorder.rank):
            recorder.call()
        recorder.call(done=False)
    verdict = judge(ranks)
    assert (verdict["kind"], verdict["gaps"].count("length_of_wait")) == ("INCOMPLETE_DATA", 0)


def test_a_dump_from_before_the_hang_does_not_speak_for_its_rank(judge, tmp_path):
    ranks = waiting_for([2])
    ranks[0] = flights.job(4, steps=2)[0].call(done=False)
    (tmp_path / "log").write_text(flights.timeouts([0, 1, 3], seq=6))
    assert said(judge(ranks)) == ("HANG", None, [2])


def test_an_entry_that_was_never_updated_is_no_wait(judge):
    ranks = [each.call(done=False).call() for each in flights.job(2)]
    assert judge(ranks)["kind"] == "INCOMPLETE_DATA"
    for recorder in ranks:
        recorder.call()
    assert judge(ranks, layout="active")["kind"] == "INCOMPLETE_DATA"


def test_a_run_that_ended_well_outweighs_dumps_but_not_a_time_out(
    judge, tmp_path_factory, tmp_path
):
    run = tmp_path_factory.mktemp("run")
    Cluster(4, steps=20).write(lambda node: run)
    alone = said(report_on(run)["verdict"])
    assert said(judge(flights.job(4), run)) == alone
    assert said(judge(waiting_for([2]), run)) == alone
    (tmp_path / "log").write_text(flights.timeouts([0], seq=6))
    assert said(judge(waiting_for([2]), run)) == ("HANG", None, [2])


def beside_a_run(tmp_path, processes, recorders, log=""):
    for recorder in recorders:
        (tmp_path / f"rank_{recorder.rank}").write_bytes(recorder.dump())
    (tmp_path / "log").write_text(log)
    for process in processes:
        process.world_size = len(processes)
    files = read_sources([tmp_path], Layout(), None)
    report = diagnose(replace(files, run=Run(status="failed", processes=processes))).report
    (stop,) = (each for each in report["findings"] if each["kind"] in ("HANG", "RANK_DIED"))
    assert stop == report["verdict"]
    return *said(stop), stop["where"]


def hung_on_rank_1():
    waiting = [
        endings.rank(n, endings.STEP[:6], "item", 600, failure=endings.ABORTED) for n in (0, 2)
    ]
    return [*waiting, endings.rank(1, endings.STEP[:1], "read", 600, failure=endings.STOPPED)]


def test_a_hung_run_leads_since_it_has_the_late_ranks_line(tmp_path):
    log = flights.timeouts([0, 2], seq=6)
    found = beside_a_run(tmp_path, hung_on_rank_1(), waiting_for([1], 3), log)
    assert found == ("HANG", None, [1], "data.py:9")


def test_dumps_lead_a_hung_run_where_they_show_a_mismatch(tmp_path):
    ranks = waiting_for([1], 3)
    ranks[1].call(done=False, size=9, line=55)
    found = beside_a_run(tmp_path, hung_on_rank_1(), ranks)
    assert found == ("HANG", "mismatch", [1], "/job/train.py:55")


def test_a_log_clears_a_rank_that_the_watchdog_aborted(tmp_path):
    ranks = [
        endings.rank(0, endings.STEP[:3], "item", 1, failure=endings.ABORTED),
        endings.rank(1, endings.STEP[:3], "item", 9, failure=endings.STOPPED),
    ]
    assert beside_a_run(tmp_path, ranks, waiting_for([1], 2))[::2] == ("RANK_DIED", [0])
    log = flights.timeouts([0], seq=6)
    assert beside_a_run(tmp_path, ranks, waiting_for([1], 2), log)[::2] == ("HANG", [1])


def test_an_error_after_the_time_out_does_not_excuse_the_late_rank(judge, tmp_path):
    (tmp_path / "log").write_text(flights.traceback(2, "DistBackendError: NCCL error"))
    assert said(judge(waiting_for([2]))) == ("HANG", None, [2])


def refusal(tmp_path, content):
    (tmp_path / "trace_0").write_bytes(content)
    with pytest.raises(UnreadableError) as caught:
        report_on(tmp_path / "trace_0")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_runs_no_code(tmp_path, protocol):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = pickle.dumps({"version": "2.4", "entries": [Runs()]}, protocol)
    assert "nothing in it was run" in refusal(tmp_path, content)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_gets_one_line(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
    assert "checkpoint" in refusal(tmp_path, (tmp_path / "model.pt").read_bytes())
    assert "checkpoint" in refusal(tmp_path, pickle.dumps({"weights": [1.0]}))


START = b"\x80\x02}X\x07\0\0\0entries"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (START + b"(" * 100, "levels of nesting"),
        (START + b"]" * 3000, "objects"),
        (START + b"N" * 20_000, "opcodes"),
        (gzip.compress(START + b"N" * (2 << 20)), "over the limit of 1 MiB"),
        (START + b"X\xff\xff\xff\xff", "cut short"),
        (START + b"]r\xff\xff\xff\xff", "cut short"),  # The standard unpickler makes room for it.
        (START + b")" + b"\x85" * 1500 + b"s.", "unknown layout"),
        (b'{"pg_config": ' + b"[" * 100_000, "200 levels of nesting"),
        (b'{"pg_config": [' + b"[]," * 2000, "objects"),
        (b'{"pg_config": {}, "entries": [{"profiling_name": 3}]}', "unknown layout"),
    ],
    ids=range(10),
)
def test_every_cost_has_a_limit(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(plain_pickle, "MAX_OBJECTS", 1000)
    monkeypatch.setattr(plain_pickle, "MAX_OPCODES", 10_000)
    monkeypatch.setattr(dumps, "LARGEST_BYTES", 1 << 20)
    monkeypatch.setattr(json_values, "MAX_CONTAINERS", 1000)
    assert cause in refusal(tmp_path, content)


@settings(max_examples=150, deadline=None)
@given(st.sampled_from(["pickle", "json"]), st.floats(0, 1), st.binary(max_size=2))
def test_a_damaged_dump_is_read_or_refused(tmp_path_factory, layout, share, damage):
    content = waiting_for([])[0].dump(layout, buffer_size=3)
    at = int(share * len(content))
    path = tmp_path_factory.getbasetemp() / "damaged_0"
    path.write_bytes(content[:at] + damage + content[at + 1 :])
    with contextlib.suppress(UnreadableError):
        report_on(path)


REAL_JOB = """
    import os
    from support.ranks import *
    from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json
    def train(rank):
        x = torch.ones(8)
        group = dist.new_group([0, 1, 2])
        for step in range(3):
            dist.all_reduce(x, group=group)
        if rank != 1:
            work = dist.all_reduce(x, group=group, async_op=True)  # blame
        with open(f"pickles/trace_{rank}", "wb") as file:
            file.write(_dump_fr_trace())
        with open(f"json/trace_{rank}.json", "wb") as file:
            file.write(_dump_fr_trace_json())
        dist.barrier()
        os._exit(0)
    on_ranks(3, train)
"""


def test_real_dumps_from_gloo(project):
    c10d = pytest.importorskip("torch._C._distributed_c10d")
    if not hasattr(c10d, "_dump_fr_trace_json"):
        pytest.skip("This torch records no collective of gloo's.")
    for folder in ("pickles", "json"):
        (project.path / folder).mkdir()
    project.write("import torch", REAL_JOB)
    assert project.whyidle("run", "--out", "run", "train.py").returncode == 0
    verdict = report_on(project.path / "pickles")["verdict"]
    assert said(verdict) == ("HANG", None, [1])
    assert verdict["where"].endswith(project.line_of("# blame"))
    assert said(report_on(project.path / "json")["verdict"]) == ("HANG", None, [1])
