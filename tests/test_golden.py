"""Whole reports, against those that were last reviewed. A change of wording shows as a diff."""

import pytest
from support.cluster import Cluster
from support.corpus import CORPUS, entries, needs_the_corpus
from support.golden import as_json, assert_golden
from support.jobs import ROOT
from support.traces import Job, input_bound

import whyidle

RECORDED = sorted((ROOT / "tests/recorded").iterdir())


def judgement(report):
    """The fields that do not depend on the machine that runs the test."""
    return {name: report[name] for name in ("findings", "steps", "costs", "not_measured")}


@pytest.mark.parametrize("run", RECORDED, ids=lambda run: run.name)
def test_a_recorded_run(run):
    summary = whyidle.load(run)
    fields = {name: summary[name] for name in summary if name != "whyidle_version"}
    assert_golden(f"recorded/{run.name}.json", as_json(fields))
    assert_golden(f"recorded/{run.name}.txt", repr(summary))


@needs_the_corpus
def test_the_corpus():
    """Only whyidle's own conclusions are kept, since the recordings are other people's."""
    lines = []
    for entry in entries("traces/", "logs/"):
        if "columns_assumed" in entry:
            continue
        report = whyidle.load(CORPUS / entry["file"])
        lines.append(entry["file"])
        for found in report["findings"]:
            speedups = [found["speedup"], *(found["speedup_range"] or ())]
            gain = " ".join(f"{each:.2f}" if each else "-" for each in speedups)
            names = f"{found['severity']} {found['kind']} {found['cause']}"
            lines.append(f"  {names} [{gain}] {found['headline']}")
        lines += [f"  not measured: {gap['what']}" for gap in report["not_measured"]]
    assert_golden("corpus.txt", "\n".join(lines) + "\n")


def loop(body="pass", device="cpu", before="", batches="batches(40)"):
    return f"""
        net = Net(30, "{device}")
        {before}
        for step, x in enumerate({batches}):
            x = x.to("{device}", non_blocking=True)
            loss = learn(net, net(x))
            {body}
    """


def slow_loader(work):
    return f"""
        class Data(Dataset):
            def __len__(self):
                return 160
            def __getitem__(self, index):
                {work}(10)
                return torch.ones(8)
    """


LOADER = "DataLoader(Data(), batch_size=4)"
JOBS = {
    "healthy": [loop()],
    "healthy_on_a_device": [loop(device="sim")],
    "too_few_steps": [loop(batches="batches(2)")],
    "storage": [slow_loader("block"), loop(batches=LOADER)],
    "storage_on_a_device": [slow_loader("block"), loop("loss.item()", "sim", batches=LOADER)],
    "user_code": [loop("spend(25)")],
    "gc": [loop("step % 5 or collect(100)")],
    "slowing_down": [loop("spend(3 + 2 * step)")],
    "sync": [loop("loss.item()\n            spend(20)", "sim")],
    "sync_before_long_work": [loop("loss.item()\n            spend(90)", "sim")],
    "launches": [loop(device="sim", before="net._work = compute")],
    "copies": [
        "simulator.stream.copy_s_per_byte = {'pageable': 3e-8, 'pinned': 1.5e-8}",
        loop("torch.ones(1 << 15, 8).to('sim')", "sim"),
    ],
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_on_the_virtual_clock(virtual, name):
    job = virtual(*JOBS[name])
    text = as_json(judgement(job.report))
    # Lines are named by their text, so that the script's first lines may change.
    for number, line in reversed(list(enumerate(job.script.read_text().splitlines(), 1))):
        text = text.replace(f"{job.script}:{number}", f"<{line.strip().replace(chr(34), '')}>")
    assert_golden(f"virtual/{name}.json", text)


@pytest.mark.parametrize("phase", ["input", "forward", "residual", "communication", "none"])
def test_ranks(tmp_path, phase):
    cluster = Cluster(4)
    if phase in cluster.ms:
        cluster.ms[phase][2] += 40
    if phase == "communication":
        cluster.communication_ms = 80
    cluster.write(lambda node: tmp_path)
    summary = whyidle.load(tmp_path)
    assert_golden(f"ranks/{phase}.json", as_json(judgement(summary)))
    assert_golden(f"ranks/{phase}.txt", repr(summary))


def traced(step):
    job = Job()
    for _ in job.steps(4):
        step(job)
    return job


def many_syncs(job):
    for _ in range(50):
        job.kernels(1, 30, every_us=60)
        job.item()


def launches_and_input(job):
    job.load(6_000)
    job.kernels(700, 5, every_us=20)


def pageable_copies(job):
    job.copy("HtoD (Pageable -> Device)", 20_000, 100 << 20, blocks=True)
    job.model()


TRACES = {
    "healthy": lambda: traced(Job.model),
    "input": input_bound,
    "syncs": lambda: traced(many_syncs),
    "launches": lambda: traced(lambda job: job.kernels(500, 8, every_us=20)),
    "launches_and_input": lambda: traced(launches_and_input),
    "copies": lambda: traced(pageable_copies),
}


@pytest.mark.parametrize("name", TRACES)
def test_a_trace(tmp_path, name):
    summary = whyidle.load(TRACES[name]().save(tmp_path / "trace.json"))
    assert_golden(f"traces/{name}.json", as_json(judgement(summary)))
    assert_golden(f"traces/{name}.txt", repr(summary))
