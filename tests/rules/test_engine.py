"""The engine: what it makes of claims, and what holds for the report on any source."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cluster import Cluster
from support.corpus import CORPUS, entries, needs_the_corpus
from support.jobs import ROOT
from support.traces import Job, input_bound

import whyidle
from whyidle.analysis.facts import Facts
from whyidle.analysis.sources import Sources
from whyidle.model import kinds
from whyidle.model.claims import Baseline, Basis, Bucket, Claim, Fix, Gain, Source
from whyidle.model.gaps import GapId
from whyidle.model.kinds import KINDS, Role
from whyidle.pipeline import diagnose_paths, report_on
from whyidle.render.findings import gain_text, other_findings_text
from whyidle.report.findings import finding_fields
from whyidle.rules import RULES
from whyidle.rules.engine import judge

STEP = Baseline(100, total_s=10)
RECORDED = ROOT / "tests/recorded/format-1"


def claim(kind, gain_ms=None, **fields):
    if gain_ms is not None:
        fields = {"lost_ms": gain_ms, "gain": Gain(gain_ms), "baseline": STEP, **fields}
    return Claim(kind, "a headline.", "Evidence.", (Fix("A fix."),), **fields)


def judged(*claims):
    return judge(Facts(Sources()), [lambda facts, earlier: claims]).findings


def order(*claims):
    return [finding.kind for finding in judged(*claims)]


def with_fix_gain(gain_ms, fix_gain_ms):
    whole = claim(kinds.RESIDUAL_HEAVY, gain_ms, where="train.py:7")
    fixes = (Fix("A fix.", gain=Gain(fix_gain_ms)),)
    return finding_fields(judged(dataclasses.replace(whole, fixes=fixes))[0])


def test_the_gain_of_the_fix_that_is_shown_leads():
    finding = with_fix_gain(75, 50)
    assert (finding["fix_speedup"], finding["speedup"]) == (2, 4)
    assert finding["speedup_range"] == pytest.approx([2 / 1.2, 4])
    expected = (
        "about 2.0x (1.7x to 2.0x), saving 5.0 s of this run; 4.0x with none of this cost left"
    )
    assert gain_text(finding) == expected
    stored_earlier = {
        **finding,
        "fix_speedup": None,
        "fix_speedup_range": None,
        "speedup_range": None,
    }
    assert gain_text(stored_earlier) == "about 4.0x, saving 7.5 s of this run"


@pytest.mark.parametrize(
    ("gain_ms", "has_a_device", "expected"),
    [(50, True, (2 / 1.2, 2)), (50, False, (2 / 1.2, 2.4)), (10, False, (100 / 95, 100 / 80))],
)
def test_a_range_allows_for_the_rest_of_the_step_but_not_past_idle_time(
    gain_ms, has_a_device, expected
):
    baseline = dataclasses.replace(STEP, has_a_device=has_a_device)
    (finding,) = judged(claim(kinds.RESIDUAL_HEAVY, gain_ms, baseline=baseline))
    assert finding.forecast.speedup_range == pytest.approx(expected)


def test_a_fix_never_gains_more_than_its_finding():
    finding = with_fix_gain(20, 50)
    assert (finding["fix_speedup"], finding["speedup"]) == (2, 2)


def test_other_findings_are_listed_with_their_headlines():
    finding = with_fix_gain(75, 50)
    brief = "RESIDUAL-HEAVY: a headline (train.py:7, fix gains 2.0x)."
    assert other_findings_text({"findings": [finding] * 2}) == brief
    assert other_findings_text({"findings": [finding] * 6}).endswith("page have 2 more.")


def assert_sound(findings):
    """What holds for the findings of every report."""
    for position, found in enumerate(findings):
        kind = KINDS[found["kind"]]
        assert found["cause"] is None or found["cause"] in kind.causes
        if found["speedup"] and found["speedup_range"]:
            least, most = found["speedup_range"]
            assert least <= found["speedup"] <= most
        if found["fix_speedup"]:
            least, most = found["fix_speedup_range"] or [found["fix_speedup"]] * 2
            assert 1 <= least <= found["fix_speedup"] <= most
        if kind.role is Role.CAUSE and found["severity"] != "info" and kind is not kinds.GPU_UNUSED:
            assert "info" not in [earlier["severity"] for earlier in findings[:position]]


def assert_sound_report(report):
    assert report["verdict"] == report["findings"][0]
    assert_sound(report["findings"])


@pytest.mark.parametrize(
    ("gain_ms", "fields", "severity"),
    [
        (4.9, {}, "info"),
        (5.1, {}, "warning"),
        (39, {}, "warning"),
        (41, {}, "critical"),
        (90, {"basis": Basis.ESTIMATED}, "warning"),
        (90, {"basis": Basis.BOUNDED}, "warning"),
        (90, {"role": Role.TIP}, "info"),
        (1, {"urgency": "warning"}, "warning"),
        (90, {"urgency": "warning"}, "critical"),
        (None, {}, "warning"),
        (None, {"urgency": "info"}, "info"),
    ],
)
def test_severity_follows_the_gain(gain_ms, fields, severity):
    (finding,) = judged(claim(kinds.INPUT_BOUND, gain_ms, **fields))
    assert finding.severity == severity


def test_a_gain_stops_at_the_loaders_pace():
    step = dataclasses.replace(STEP, loader_floor_ms=80)
    capped = finding_fields(*judged(claim(kinds.RESIDUAL_HEAVY, 50, baseline=step)))
    assert (capped["speedup"], capped["saved_s"]) == pytest.approx((1.25, 2))
    assert "the loader would set the pace" in capped["evidence"]
    gain = Gain(50, frees_the_loader=True)
    (freed,) = judged(claim(kinds.INPUT_BOUND, 50, baseline=step, gain=gain))
    assert freed.forecast.speedup == 2


def test_the_order_of_roles():
    assert order(
        claim(kinds.SMALL_BATCH),
        claim(kinds.BALANCED),
        claim(kinds.LOW_GPU_UTILIZATION),
        claim(kinds.RANK_DIED, urgency="warning"),
        claim(kinds.H2D_BOUND, 20),
        claim(kinds.INPUT_BOUND, 30),
    ) == [
        kinds.INPUT_BOUND,
        kinds.H2D_BOUND,
        kinds.RANK_DIED,
        kinds.LOW_GPU_UTILIZATION,
        kinds.BALANCED,
        kinds.SMALL_BATCH,
    ]
    stopped = order(claim(kinds.COMPUTE_BOUND), claim(kinds.INPUT_BOUND, 90), claim(kinds.HANG))
    assert stopped == [kinds.HANG, kinds.INPUT_BOUND]


@pytest.mark.parametrize(
    ("work", "sync_ms", "sync_leads"),
    [
        (claim(kinds.INPUT_BOUND, 50), 43, True),
        (claim(kinds.INPUT_BOUND, 50), 42, False),
        (claim(kinds.RESIDUAL_HEAVY, 50, cause="user_code"), 31, True),
        (claim(kinds.RESIDUAL_HEAVY, 50, cause="user_code"), 29, False),
        (claim(kinds.RESIDUAL_HEAVY, 50, cause="checkpoint"), 49, False),
    ],
)
def test_a_sync_leads_the_work_that_it_exposes(work, sync_ms, sync_leads):
    assert (order(work, claim(kinds.SYNC_BOUND, sync_ms))[0] is kinds.SYNC_BOUND) == sync_leads


def test_the_runs_finding_stands_over_a_traces():
    (finding,) = judged(
        claim(kinds.INPUT_BOUND, 20), claim(kinds.INPUT_BOUND, 60, source=Source.TRACE)
    )
    assert finding.claim.source is Source.RUN
    by_source = order(
        claim(kinds.SYNC_BOUND, 90, source=Source.TRACE), claim(kinds.INPUT_BOUND, 20)
    )
    assert by_source == [kinds.INPUT_BOUND, kinds.SYNC_BOUND]


def test_a_runs_tip_does_not_hide_a_logs_other_cause():
    findings = judged(
        claim(kinds.THROTTLED, cause="power", role=Role.TIP),
        claim(kinds.THROTTLED, cause="thermal", source=Source.LOG),
    )
    assert [finding.claim.cause for finding in findings] == ["thermal", "power"]


def test_a_later_rule_does_not_see_explained_time(tmp_path):
    cluster = Cluster(2)
    cluster.ms["input"] += 100
    cluster.write(lambda node: tmp_path)
    facts = diagnose_paths(tmp_path).facts

    def explains_the_wait(facts, earlier):
        yield claim(kinds.CPU_CONTENTION, explains={Bucket.INPUT: 100})

    assert judge(facts, RULES).findings[0].kind is kinds.INPUT_BOUND
    findings = judge(facts, [explains_the_wait, *RULES]).findings
    assert kinds.INPUT_BOUND not in [finding.kind for finding in findings]


def test_findings_cannot_be_changed():
    (finding,) = judged(claim(kinds.INPUT_BOUND, 30))
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.severity = "info"
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding.claim.headline = ""


def test_a_rule_that_raises_costs_only_its_own_findings(monkeypatch):
    def broken(facts, earlier):
        yield claim(kinds.HANG)
        raise KeyError("phase")

    facts = diagnose_paths(RECORDED).facts
    with pytest.raises(KeyError):
        judge(facts, [broken])
    monkeypatch.delenv("WHYIDLE_DEBUG")
    judgement = judge(facts, [broken, *RULES])
    assert judgement.findings == judge(facts, RULES).findings
    assert judgement.gaps[0].id is GapId.RULE_FAILED and "broken" in judgement.gaps[0].what
    healthy = judge(facts, [broken, lambda *_: [claim(kinds.BALANCED)]]).findings
    assert [finding.kind for finding in healthy] == [kinds.INCOMPLETE_DATA]


TIMES_MS = st.floats(-10, 200)
GAINS = st.builds(
    Gain, TIMES_MS, st.none() | TIMES_MS, st.none() | TIMES_MS, st.booleans(), st.booleans()
)


@st.composite
def any_claim(draw):
    kind = draw(st.sampled_from(list(KINDS.values())))
    return claim(
        kind,
        cause=draw(st.sampled_from([None, *kind.causes])),
        where=draw(st.sampled_from([None, "train.py:1"])),
        gain=draw(st.none() | GAINS),
        baseline=Baseline(100, loader_floor_ms=draw(st.sampled_from([0, 70, 150]))),
        basis=draw(st.sampled_from(Basis)),
        source=draw(st.sampled_from(Source)),
    )


@given(st.lists(any_claim(), max_size=8))
def test_any_claims_give_a_sound_report(claims):
    findings = judged(*claims)
    assert findings
    assert_sound([finding_fields(finding) for finding in findings])


@needs_the_corpus
def test_the_corpus_and_a_run_give_sound_reports_together():
    for entry in entries("logs/", "traces/resnet50", "traces/d2h", "traces/cpu-only"):
        if "columns_assumed" not in entry:
            assert_sound_report(report_on(CORPUS / entry["file"]))
            assert_sound_report(report_on(RECORDED, CORPUS / entry["file"]))


def test_a_usual_power_limit_does_not_lead_a_gpu_that_mostly_idles(tmp_path):
    rows = ["timestamp, index, utilization.gpu, power.draw, power.limit, clocks.sm, clocks.max.sm"]
    for second in range(120):
        readings = "98, 297, 300, 1500" if second % 10 < 3 else "2, 70, 300, 1900"
        rows.append(f"2026/01/01 10:{second // 60:02}:{second % 60:02}.000, 0, {readings}, 1900")
    (tmp_path / "gpu.csv").write_text("\n".join(rows) + "\n")
    findings = whyidle.load(tmp_path / "gpu.csv")["findings"]
    assert [(found["kind"], found["severity"]) for found in findings] == [
        ("BURSTY_GPU", "warning"),
        ("MODERATE_GPU_UTILIZATION", "info"),
        ("THROTTLED", "info"),
    ]


def trace_of(tmp_path, step):
    job = Job()
    for _ in job.steps(4):
        step(job)
    return job.save(tmp_path / "trace.json")


def launches(job):
    job.kernels(500, 8, every_us=20)  # 4 ms of work, which the profiler spreads over 10.


def syncs(job):
    for _ in range(50):
        job.kernels(1, 30, every_us=60)
        job.item()


def run_with_steps_of(tmp_path, step_ms):
    """A healthy run on a device, all of whose time is in the model."""
    cluster = Cluster(1, steps=2000, jitter=0)
    for phase in cluster.ms:
        cluster.ms[phase][:] = step_ms / 2 if phase in ("forward", "backward") else 0
    cluster.communication_ms = 0
    cluster.write(lambda node: tmp_path / f"run of {step_ms} ms")
    return tmp_path / f"run of {step_ms} ms"


def test_a_trace_alone_only_bounds_the_cost_of_launches(tmp_path):
    verdict = report_on(trace_of(tmp_path, launches))["verdict"]
    assert (verdict["kind"], verdict["basis"]) == ("LAUNCH_BOUND", "bounded")
    assert verdict["speedup"] is None
    assert verdict["speedup_range"] == pytest.approx([1, 2.5], rel=0.01)


@pytest.mark.parametrize("load_us", [3_000, 6_000])
def test_a_wait_for_data_leads_a_traces_launches(tmp_path, load_us):
    trace = trace_of(tmp_path, lambda job: (job.load(load_us), job.kernels(700, 2, every_us=20)))
    assert [found["kind"] for found in report_on(trace)["findings"]] == [
        "INPUT_BOUND",
        "LAUNCH_BOUND",
    ]


def test_the_runs_own_steps_bound_what_the_trace_may_claim(tmp_path):
    trace = trace_of(tmp_path, launches)
    assert report_on(run_with_steps_of(tmp_path, 4.2), trace)["verdict"]["kind"] == "COMPUTE_BOUND"
    verdict = report_on(run_with_steps_of(tmp_path, 8), trace)["verdict"]
    assert (verdict["kind"], verdict["basis"]) == ("LAUNCH_BOUND", "estimated")
    assert verdict["speedup"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("share", [0.8, 0.6, 0.45])
def test_a_merged_forecast_lies_within_its_range(tmp_path, share):
    trace = trace_of(tmp_path, syncs)
    alone = report_on(trace)
    step_ms = share * alone["steps"]["time_ms"]["mean"]
    merged = report_on(run_with_steps_of(tmp_path, step_ms), trace)
    assert_sound_report(merged)
    if share > 0.5:
        verdict = merged["verdict"]
        most = (verdict["speedup_range"] or [verdict["speedup"]])[-1]
        assert verdict["kind"] == "SYNC_BOUND"
        assert most <= step_ms / 1.5  # The kernels alone take 1.5 ms.


def run_of(tmp_path, cluster):
    cluster.write(lambda node: tmp_path / f"node{node}")
    return tmp_path / "node0"


def kinds_in(*paths):
    report = report_on(*paths)
    assert_sound_report(report)
    return [found["kind"] for found in report["findings"]]


def waiting_rank(tmp_path):
    job = Job(rank=0, world_size=2)
    for _ in job.steps(4):
        job.model(95)
        job.kernels(1, 50_000, name="ncclKernel_AllReduce")
        job.sync()
    return job.save(tmp_path / "rank0.json")


def log_of(tmp_path, name, heading, row):
    (tmp_path / name).write_text(heading + "\n" + f"{row}\n" * 60)
    return tmp_path / name


def swapping(tmp_path):
    heading = "r b swpd free buff cache si so bi bo in cs us sy id wa st"
    return log_of(tmp_path, "vmstat.log", heading, "1 0 9 9 9 9 50000 0 0 0 9 9 5 5 90 0 0")


@pytest.mark.parametrize("per_node", [2, 1])
def test_a_waiting_ranks_trace_is_not_taken_for_communication(tmp_path, per_node):
    cluster = Cluster(2, per_node=per_node)
    cluster.ms["input"][1] += 50
    run, trace = run_of(tmp_path, cluster), waiting_rank(tmp_path)
    assert kinds_in(trace) == ["COMMUNICATION_BOUND"]
    alone = kinds_in(run)
    assert alone[0] == {2: "INPUT_STRAGGLER", 1: "INCOMPLETE_DATA"}[per_node]
    assert kinds_in(run, trace) == alone
    assert set(kinds_in(run, swapping(tmp_path))) == {*alone, "HOST_PRESSURE"}


def test_a_logs_symptom_does_not_overrule_measured_steps(tmp_path):
    log = log_of(tmp_path, "gpu.csv", "index, utilization.gpu", "0, 20")
    assert kinds_in(log) == ["LOW_GPU_UTILIZATION"]
    for measured in (run_of(tmp_path, Cluster(1)), trace_of(tmp_path, Job.model)):
        assert kinds_in(measured, log) == ["COMPUTE_BOUND", "LOW_GPU_UTILIZATION"]
        assert kinds_in(measured, swapping(tmp_path)) == ["HOST_PRESSURE"]


def test_a_trace_does_not_contradict_the_runs_own_input_time(tmp_path):
    trace = input_bound().save(tmp_path / "trace.json")
    assert kinds_in(run_of(tmp_path, Cluster(1)), trace) == ["COMPUTE_BOUND"]


def test_a_trace_with_no_steps_gives_only_a_bound_beside_a_run(tmp_path):
    job = Job()
    for _ in range(4):
        syncs(job)
    cluster = Cluster(1)
    cluster.ms["input"] += 30
    first, second, *_ = report_on(run_of(tmp_path, cluster), job.save(tmp_path / "t"))["findings"]
    assert (first["kind"], second["kind"]) == ("INPUT_BOUND", "SYNC_BOUND")
    assert (second["basis"], second["speedup"]) == ("bounded", None)
