"""A long run is read as an excerpt. Here short ones are, and must give what all their marks do."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import loops
from support.cluster import Cluster

from whyidle import journal
from whyidle.analysis.ranks.last_position import find_last_position
from whyidle.analysis.ranks.time_outs import JobEnd
from whyidle.analysis.steps.device_clock import MAX_DRIFT
from whyidle.analysis.steps.step_stats import step_table_of
from whyidle.export import formats, slices
from whyidle.journal import framing
from whyidle.pipeline import diagnose_paths
from whyidle.readers.run import folded_fetches, launchers, many_ranks, step_choice, stored
from whyidle.readers.run.blocks import read_journal
from whyidle.render.html.pages import render_html

ROUNDED = re.compile(r"(?<![:\d])\d[\d,.]*")  # Figures in a sentence, but not a line's number.


def differences(got, wanted, rel, path=""):
    if isinstance(wanted, dict) and isinstance(got, dict) and got.keys() == wanted.keys():
        pairs = [(f"{path}.{key}", got[key], wanted[key]) for key in wanted]
    elif isinstance(wanted, list) and isinstance(got, list) and len(got) == len(wanted):
        pairs = [(f"{path}[{at}]", *pair) for at, pair in enumerate(zip(got, wanted, strict=True))]
    elif isinstance(wanted, float):
        return [(path, got, wanted)] * (got != pytest.approx(wanted, rel=rel, abs=rel))
    elif isinstance(wanted, str) and isinstance(got, str):
        return [(path, got, wanted)] * (ROUNDED.sub("", got) != ROUNDED.sub("", wanted))
    else:
        return [(path, got, wanted)] * (got != wanted)
    return [each for name, *pair in pairs for each in differences(*pair, rel, name)]


def draw(patch, steps, stretch_steps=16):
    patch.setattr(step_choice, "MIN_STRIDE", 2)
    patch.setattr(step_choice, "DRAWN_MARKS", 1)
    patch.setattr(step_choice, "DRAWN_STEPS", steps)
    patch.setattr(step_choice, "STRETCH_STEPS", stretch_steps)
    patch.setattr(step_choice, "FEWEST_STAND_INS", 4)
    patch.setattr(step_choice, "MOST_STAND_INS", 8)
    patch.setattr(step_choice, "MAX_NOTED_STEPS", 8)
    patch.setattr(folded_fetches, "FOLDED_ROWS", 32)


@pytest.fixture
def excerpted(monkeypatch):
    """Diagnoses a folder with one step in 8 drawn, and checks that against reading all of it."""

    def diagnose(folder, rel=0.02, is_cut=True, stretch_steps=16, but=()):
        whole = diagnose_paths(folder)
        with monkeypatch.context() as patch:
            draw(patch, whole.report["steps"]["count"] / 6, stretch_steps)
            cut = diagnose_paths(folder)
            render_html(cut.report, cut.charts())
        kept, marks = (len(each.facts.stats.sampled.table.timeline) for each in (cut, whole))
        assert kept < 0.6 * marks if is_cut else kept == marks
        gaps = [gap for gap in cut.report["not_measured"] if gap["id"] != "estimated_phases"]
        assert len(cut.report["not_measured"]) - len(gaps) == is_cut
        unlike = differences({**cut.report, "not_measured": gaps}, whole.report, rel)
        assert not [each for each in unlike if not each[0].startswith(but)]
        # Rank by rank, since of several alike ranks any may be the one that is judged.
        means_ms = ([ms.mean() for ms in step_ms_by_rank(each)] for each in (cut, whole))
        assert next(means_ms) == pytest.approx(next(means_ms), rel=1e-7)
        return cut, whole

    return diagnose


def step_ms_by_rank(diagnosis):
    return [each.steady.step_ms.astype(float) for each in diagnosis.facts.selection.rank_stats]


def said(diagnosis):
    findings = diagnosis.report["findings"]
    return [(f"{each['kind']} {each['cause']}", each["where"]) for each in findings]


def test_each_pause_keeps_its_cause_line_and_period(virtual, excerpted):
    job = virtual("""
        def log():
            spend(12)  # often
        def wait():
            block(500)  # once
        net, step = Net(1.5), 0
        for epoch in range(4):
            for x in batches(200):
                step += 1
                learn(net, net(x))
                if step % 25 == 0:
                    log()
                if step == 333:
                    wait()
            with torch.no_grad():
                for x in batches(100):
                    net(x)  # validation
    """)
    cut, whole = excerpted(job.script.parent)
    costs = {each["where"]: each["every_steps"] for each in cut.report["costs"]}
    assert costs == {job.line("# often"): 25, job.line("# once"): None, job.line("# valid"): 200}
    assert cut.facts.stats.steady.step_ms == pytest.approx(whole.facts.stats.steady.step_ms)
    charts = cut.charts().step_chart, whole.charts().step_chart
    assert not differences(vars(charts[0]), vars(charts[1]), rel=0.01)


JOBS = {
    "SLOWING_DOWN sudden": """
        net = Net(3)
        for step, x in enumerate(batches(1200)):
            learn(net, net(x))
            spend(0.3)
            if 700 <= step < 900:
                block(30)  # blame
    """,
    "SLOWING_DOWN": """
        net = Net(3)
        for step, x in enumerate(batches(1200)):
            learn(net, net(x))
            spend(1 + step / 200)  # blame
    """,
    "SYNC_BOUND": """
        net = Net(4, "sim")
        for step, x in enumerate(batches(1200)):
            loss = learn(net, net(x.to("sim", non_blocking=True)))
            loss.item()  # blame
            spend(3 + step % 3 / 10)
    """,
    "RESIDUAL_HEAVY": """
        net = Net(4, "sim")
        for step, x in enumerate(batches(1200)):
            loss = learn(net, net(x.to("sim", non_blocking=True)))
            if step % 40 == 0:
                loss.item()
                spend(150)  # blame
    """,
    "INPUT_BOUND preprocessing": """
        import support.virtual_workers
        class Data(Dataset):
            def __len__(self):
                return 400
            def __getitem__(self, index):
                spend(12)  # blame
                return torch.zeros(8)
        net, loader = Net(3), DataLoader(Data(), num_workers=2)
        for epoch in range(3):
            for x in loader:
                learn(net, net(x))
    """,
    "INPUT_BOUND": """
        import random
        net, data = Net(2), torch.randn(64, 8)
        def get_batch():
            spend(3)  # blame
            return data[random.sample(range(64), 4)]
        for step in range(1200):
            x = get_batch()
            learn(net, net(x))
    """,
    "RESIDUAL_HEAVY user_code": """
        import whyidle
        net = Net(2)
        for step, x in enumerate(batches(1200)):
            with whyidle.span("work"):
                learn(net, net(x))
            spend(2)  # blame
            whyidle.step(samples=4, tokens=100)
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", JOBS)
def test_other_faults(virtual, excerpted, fault):
    job = virtual(JOBS[fault])
    cut, _ = excerpted(job.script.parent, rel=0.05)
    assert any(name.startswith(fault) and line == job.line() for name, line in said(cut))


LOOPS = {
    "two optimizers": """
        critic, maker = Net(1), Net(2)
        for x in batches(800):
            learn(critic, critic(maker(x).detach()))
            learn(maker, critic(maker(x)))
    """,
    "accumulation, with a short last step": """
        net = Net(1)
        for epoch in range(5):
            for index, x in enumerate(batches(482), 1):
                net(x).sum().backward()
                if index % 3 == 0 or index == 482:
                    net.optimizer.step()
                    spend(1)
    """,
    "inference": """
        net = Net(3)
        with torch.no_grad():
            for x in batches(1200):
                net(x)
                spend(1)
    """,
    "a host that runs ahead of its device": """
        net = Net(6, "sim")
        for step, x in enumerate(batches(1200)):
            loss = learn(net, net(x.to("sim", non_blocking=True)))
            if step % 10 == 0:
                loss.item()
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_other_loops(virtual, excerpted, loop):
    excerpted(virtual(LOOPS[loop]).script.parent, rel=0.05, stretch_steps=32)


@pytest.mark.slow
def test_steps_that_the_reader_mistakes_are_read_whole(virtual, excerpted):
    job = virtual("""
        net = Net(1)
        for step, x in enumerate(batches(600)):
            for half in x.chunk(2):
                net(half).sum().backward()
    """)
    cut, _ = excerpted(job.script.parent, rel=1e-9, is_cut=False)
    assert cut.report["steps"]["count"] == 600


@pytest.mark.slow
def test_batches_of_many_sizes_a_rare_span_and_validation_that_grows(virtual, monkeypatch):
    job = virtual("""
        import random, whyidle
        net, sizes = Net(1), random.Random(0)
        for step in range(1500):
            size = sizes.randint(2, 32)
            net.ms = 1 + size / 8
            learn(net, net(torch.zeros(size, 8)))
            if step % 50 == 7:
                with whyidle.span("log"):
                    spend(2)
            if step % 60 == 59:
                with torch.no_grad(), whyidle.span("validation"):
                    spend(100 + step / 50)
            whyidle.step(samples=size, tokens=size * size)
    """)
    whole = diagnose_paths(job.script.parent).report
    draw(monkeypatch, 250)
    cut = diagnose_paths(job.script.parent).report
    assert "estimated_phases" in [gap["id"] for gap in cut["not_measured"]]
    for field in ("steps", "costs", "verdict"):
        assert not differences(cut[field], whole[field], rel=0.02)


@pytest.mark.slow
def test_every_request_is_counted_where_steps_are_declared(virtual, excerpted):
    job = virtual("""
        import whyidle
        from whyidle.journal import marks
        from whyidle.probe.recorder import recorder
        net = Net(3)
        def moment(key, size=0):
            recorder.current_thread().mark(marks.INSTANT, 0, key, size)
        with torch.no_grad():
            for x in batches(600):
                moment(marks.GENERATING)
                moment(marks.PROMPT, 8)
                net(x)
                moment(marks.FIRST_TOKEN)
                net(x)
                moment(marks.SEQUENCES, 1)
                moment(marks.GENERATED, 2)
                whyidle.step()
    """)
    cut, _ = excerpted(job.script.parent, rel=1e-9, is_cut=False)
    assert cut.report["serving"]["requests"] >= 590  # Less the warm-up.


def written(cluster, folder):
    cluster.write(lambda node: folder)
    return folder


def always_late(cluster):
    cluster.ms["input"][2] += 25


def stalls_once(cluster):
    cluster.ms["residual"][1, 1234] += 60_000


def saves_now_and_then(cluster):
    cluster.ms["residual"][0, 50::100] += 9000


def take_turns(cluster):
    slowest = np.random.default_rng(1).integers(4, size=cluster.steps)
    cluster.ms["input"][slowest, np.arange(cluster.steps)] += 40


def slows_for_a_while(cluster):
    cluster.ms["input"][:, 1500:1900] += 150


@pytest.mark.parametrize(
    ("plant", "kind", "rank"),
    [
        (stalls_once, "STRAGGLER", 1),
        pytest.param(saves_now_and_then, "STRAGGLER", 0, marks=pytest.mark.slow),
        (take_turns, "INPUT_STRAGGLER", None),
        pytest.param(slows_for_a_while, "SLOWING_DOWN", None, marks=pytest.mark.slow),
    ],
)
def test_ranks(tmp_path, excerpted, plant, kind, rank):
    cluster = Cluster(4, 3000)
    plant(cluster)
    cut, whole = excerpted(written(cluster, tmp_path), rel=0.15)
    assert (cut.report["verdict"]["kind"], cut.report["verdict"]["rank"]) == (kind, rank)
    np.testing.assert_allclose(step_ms_by_rank(cut), step_ms_by_rank(whole), rtol=1e-6)


def test_a_rank_that_is_late_for_a_short_while(tmp_path, excerpted):
    cluster = Cluster(3, 3000)
    cluster.ms["input"][1, 1300:1360] += 700
    cut, _ = excerpted(written(cluster, tmp_path), rel=0.05)
    assert (cut.report["verdict"]["kind"], cut.report["verdict"]["rank"]) == ("INPUT_STRAGGLER", 1)
    assert cut.report["verdict"]["lost_ms_per_step"] == pytest.approx(60 * 700 / 3000, rel=0.02)


@pytest.mark.slow
def test_ranks_that_take_long_turns_are_not_blamed_for_the_draw(tmp_path, monkeypatch):
    cluster = Cluster(3, 3000)
    steps = np.arange(cluster.steps)
    cluster.ms["input"][steps // 100 % 3, steps] += 60
    draw(monkeypatch, 200)
    verdict = diagnose_paths(written(cluster, tmp_path)).report["verdict"]
    assert (verdict["kind"], verdict["rank"]) == ("INPUT_STRAGGLER", None)


def test_pauses_of_one_length_keep_their_own_phases(tmp_path, excerpted):
    cluster = Cluster(1, 6000)
    cluster.ms["input"][:, ::37] += 400
    cluster.ms["residual"][:, ::50] += 400
    cut, whole = excerpted(written(cluster, tmp_path), rel=0.05)
    got_us, wanted_us = (each.facts.stats.sampled.table.phases_us for each in (cut, whole))
    assert np.abs(got_us - wanted_us)[2:].max() < 100_000


def test_an_export_reads_only_the_first_steps(tmp_path, monkeypatch):
    folder = written(Cluster(1, 8000), tmp_path)
    monkeypatch.setattr(formats, "MOST_STEPS", 300)
    whole = formats.perfetto(folder)
    draw(monkeypatch, 1000)
    tables = []
    monkeypatch.setattr(
        slices, "step_table_of", lambda process: tables.append(step_table_of(process)) or tables[0]
    )
    assert formats.perfetto(folder) == whole
    assert len(tables[0].steps) < 3000


@pytest.mark.slow
def test_a_thread_that_fetches_and_runs_a_model(virtual, excerpted):
    """It has steps of its own, and so is an excerpt too."""
    job = virtual("""
        import threading
        net, teacher, loader = Net(3), Net(1), iter(batches(1200))
        asked, made = threading.Semaphore(0), threading.Semaphore(0)
        def feed():
            while asked.acquire():
                with torch.no_grad():
                    feed.x = teacher(next(loader))
                made.release()
        threading.Thread(target=feed, daemon=True).start()
        for step in range(1200):
            asked.release()
            made.acquire()
            learn(net, net(feed.x))
    """)
    cut, _ = excerpted(job.script.parent, rel=0.05)
    assert cut.report["loader"]["batches_per_step"] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("limit", ["LONG_JOURNAL_BYTES", "LONG_JOURNAL_MARKS"])
def test_each_of_many_long_ranks_is_measured_apart(tmp_path, excerpted, monkeypatch, limit):
    monkeypatch.setattr(many_ranks, limit, 1000)
    cluster = Cluster(3, 2000)
    always_late(cluster)
    cut, _ = excerpted(written(cluster, tmp_path), rel=0.05)
    assert cut.report["verdict"]["rank"] == 2
    assert all(process.digest for process in cut.facts.run.processes)


def test_a_damaged_stretch_is_left_out_as_in_a_short_run(tmp_path, excerpted):
    cluster = Cluster(1, 20_000)
    path = written(cluster, tmp_path) / journal.FOLDER / f"0{journal.SUFFIX}"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 3] + data[len(data) // 2 :])
    cut, _ = excerpted(tmp_path)
    assert cut.report["steps"]["count"] < 19_000


def test_where_a_rank_stopped_counts_the_steps_left_out(tmp_path, excerpted):
    """Ranks keep different steps, and must still agree on how many calls each has made."""
    cluster = Cluster(4, 3000)
    stalls_once(cluster)
    cut, whole = excerpted(written(cluster, tmp_path), rel=0.15)
    for ours, theirs in zip(cut.facts.run.processes, whole.facts.run.processes, strict=True):
        assert ours.timelines[0].excerpt
        got, wanted = (find_last_position(each, 0, JobEnd(False, False)) for each in (ours, theirs))
        assert replace(got, process=None, min_time_out_s=0) == replace(
            wanted, process=None, min_time_out_s=0
        )


def test_every_call_of_generate_is_timed_on_the_device(tmp_path, monkeypatch):
    loops.write_loop(tmp_path, loops.requests(1200, tokens=40, idle_s=0.1))
    whole = diagnose_paths(tmp_path)
    draw(monkeypatch, 128)
    monkeypatch.setattr(step_choice, "MAX_PATTERNS", 4)
    cut = diagnose_paths(tmp_path)
    assert cut.facts.stats.skipped_count > 400
    assert said(cut) == said(whole)
    assert not differences(cut.report["steps"], whole.report["steps"], rel=0.03)
    for field in ("requests", "generated_tokens", "ttft_ms", "e2e_ms", "decode_tokens_per_s"):
        got, wanted = (each.report["serving"][field] for each in (cut, whole))
        assert not differences(got, wanted, rel=2 * MAX_DRIFT)  # Fewer events bound the drift.


def test_a_rollout_belongs_to_the_step_after_it(tmp_path, excerpted):
    loops.write_loop(tmp_path, loops.rollouts(150, actions=64, updates=20, environment_ms=3))
    cut, whole = excerpted(tmp_path, rel=0.04)
    assert said(cut)[0] == ("ROLLOUT_BOUND environment", "train.py:1")
    assert step_ms_by_rank(cut)[0] == pytest.approx(step_ms_by_rank(whole)[0], rel=1e-5)


AGENTS = {
    "on-policy": """
        for iteration in range(120):
            seen = []
            for _ in range(16):
                with torch.no_grad():
                    chosen = net(x).argmax(1)
                x = work(2 + iteration % 3 / 4, chosen)  # blame
                seen.append(x)
            for _ in range(10):
                learn(net, net(torch.cat(seen)))
    """,
    "off-policy, with evaluations": """
        @torch.no_grad()
        def evaluate():
            for _ in range(200):
                work(1, net(x))
        for step in range(1200):
            with torch.no_grad():
                chosen = net(x).argmax()
            x = work(6, chosen)  # blame
            learn(net, net(data))
            if step % 100 == 50:
                evaluate()
    """,
    "a decode loop of varying length, and a reward": """
        import random
        lengths = random.Random(0)
        for step in range(1000):
            text = torch.ones(4, 1, 8)
            with torch.no_grad():
                for _ in range(lengths.randint(5, 7)):
                    text = torch.cat([text, net(text)[:, -1:]], 1)
            marks = work(20, text, pause=block)  # blame
            learn(net, net(text) * marks)
    """,
}
AGENTS_SETUP = """
    net, x, data = Net(3), torch.ones(1, 8), torch.ones(32, 8)
    def work(ms, *inputs, pause=spend):
        pause(ms)
        return torch.ones(1, 8)
"""


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_agents(virtual, excerpted, agent):
    job = virtual(AGENTS_SETUP, AGENTS[agent])
    cut, _ = excerpted(job.script.parent, rel=0.05)
    assert (cut.report["verdict"]["kind"], cut.report["verdict"]["where"]) == (
        "ROLLOUT_BOUND",
        job.line(),
    )


@pytest.mark.slow
def test_rollouts_beside_evaluations_are_read_whole(virtual, excerpted):
    """Neither way of cutting puts an evaluation in the step before, and a rollout in the next."""
    job = virtual(
        AGENTS_SETUP,
        """
        @torch.no_grad()
        def evaluate():
            for _ in range(30):
                work(1, net(x))
        for iteration in range(120):
            seen = []
            for _ in range(16):
                with torch.no_grad():
                    chosen = net(x).argmax(1)
                x = work(2, chosen)
                seen.append(x)
            for _ in range(10):
                learn(net, net(torch.cat(seen)))
            if iteration % 2:
                evaluate()
        """,
    )
    cut, _ = excerpted(job.script.parent, rel=1e-9, is_cut=False)
    assert cut.report["steps"]["validation_ms"]
    assert "ROLLOUT_BOUND environment" in dict(said(cut))


@pytest.mark.parametrize("is_persistent", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_workers_whose_storage_turns_slow(tmp_path, excerpted, monkeypatch, is_persistent):
    monkeypatch.setattr(loops, "SAMPLE_US", 2_000_000)  # As in a long run, most batches have none.
    cluster = loops.ClusterWithWorkers(1, 6000, 50 + 950 * is_persistent, 4, is_persistent)
    cluster.ms["input"][:, 3000:] += 150
    cluster.storage_share[3000:] = 0.6
    # A wait is split by the few batches that are both kept and watched.
    cut, whole = excerpted(written(cluster, tmp_path), rel=0.05, but=".loader.wait_ms")
    assert "train.py:3" in [where for _, where in said(cut)]
    ours, theirs = (each.facts.rank.loader_waits for each in (cut, whole))
    assert ours.cost.stages_ms == pytest.approx(theirs.cost.stages_ms, rel=1e-3)
    assert len(ours.workers) == len(theirs.workers)
    if is_persistent:
        assert len(ours.workers[0].fetches.index) < len(theirs.workers[0].fetches.index)


def test_folded_fetches_keep_their_sums_and_the_rows_that_are_asked_for(monkeypatch):
    monkeypatch.setattr(folded_fetches, "FOLDED_ROWS", 10)
    rows = np.zeros((1000, 9), np.int64)
    rows[:, 0] = 100 * np.arange(1000)
    rows[:, 2] = np.arange(1000) % 600
    rows[:, 3] = np.arange(1000) % 7 * 10_000
    bodies = framing.blocks(journal.table(journal.FETCHES, 1, 0, rows.tobytes())).bodies
    requested = folded_fetches.Requested(np.array([30_000]), np.array([30_500]), lead_rows=2)
    fetches = folded_fetches.read_fetches(bodies, np.array([85_050]), requested)
    whole_rows = fetches.start_us[fetches.counts == 1] // 100
    assert whole_rows.tolist() == [0, *range(298, 306), 600, 850]
    assert len(fetches.counts) < 30
    assert fetches.counts @ fetches.read_wall_us == pytest.approx(rows[:, 3].sum(), rel=1e-4)


def test_a_launchers_unmerged_readings_are_the_same_a_chunk_at_a_time(tmp_path):
    """Those of format 1 were never merged. Some readings lack a field, or have another for it."""
    path = tmp_path / journal.LAUNCHER
    fields = [{"util_pct": at % 100} for at in range(20_000)]
    fields[7] = {"power_w": 300}
    fields[19_000] = {}
    notes = [("gpu_card", {"index": 0, "uuid": "GPU-0", "title": "H100"})]
    notes += [("gpu", {"index": 0, "unix_s": at, **each}) for at, each in enumerate(fields)]
    path.write_bytes(journal.notes(notes))
    assert path.stat().st_size > stored.CHUNK_BYTES
    for launcher in (launchers.read_launcher(path), launchers.launcher_of(read_journal(path), 0)):
        for name in ("util_pct", "power_w"):
            wanted = [each.get(name, np.nan) for each in fields]
            np.testing.assert_array_equal(launcher.gpus[0].series.column(name), wanted)
