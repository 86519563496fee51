"""How many workers are advised, what they are forecast to give, and in whose terms."""

import numpy as np
import pytest
from test_loader_causes import with_cores

from whyidle.model.readings import Series

DATA = """
    import support.virtual_workers
    class Data(Dataset):
        def __len__(self):
            return {batches}
        def __getitem__(self, index):
            {work}
            return torch.ones(8)
    net = Net(30)
"""
LOOP = """
    loader = {loader}  # the loader
    for epoch in range({epochs}):
        for x in loader:
            learn(net, net(x))
"""


def train(virtual, work, loader="DataLoader(Data())", batches=17, epochs=1, before=""):
    return virtual(DATA.format(**locals()), before, LOOP.format(**locals()))


def with_usage(job, **readings):
    usage = job.run.processes[0].usage
    columns = {name: np.full(len(usage.unix_s), value) for name, value in readings.items()}
    job.run.processes[0].usage = Series(usage.unix_s, {**usage.columns, **columns})
    return job


@pytest.mark.parametrize(
    ("work", "cores", "shape", "workers"),
    [
        ("block(60)", 2, {}, 3),
        pytest.param("block(280)", 2, {"batches": 49}, 8, marks=pytest.mark.slow),
        ("spend(120)", 8, {"batches": 6, "epochs": 4}, 5),
    ],
)
def test_the_forecast_is_for_the_workers_advised(virtual, work, cores, shape, workers):
    job = with_cores(train(virtual, work, **shape), cores)
    verdict = job.verdict
    call = f"DataLoader(num_workers={workers}, persistent_workers=True)"
    assert verdict["fix"].startswith(f"{call} at {job.line('# the loader')}")
    fixed = train(virtual, work, call.replace("(", "(Data(), "), **shape)
    speedup = job.step_ms / fixed.step_ms
    assert verdict["fix_speedup"] == pytest.approx(speedup, rel=0.15)
    assert verdict["fix_speedup_range"][0] <= speedup <= verdict["fix_speedup_range"][1]
    assert verdict["fix_speedup"] <= verdict["speedup"]


def test_workers_fit_the_cores_and_the_memory(virtual):
    job = train(virtual, "block(1000)", batches=13)
    with_usage(job, group_bytes=1 << 30, group_limit_bytes=100 << 30)
    for cores, workers in ((1, 8), (6, 12), (96, 32)):
        assert f"num_workers={workers}," in with_cores(job, cores).verdict["fix"]
    assert "num_workers=4," in with_usage(job, group_limit_bytes=3 << 30).verdict["fix"]
    verdict = with_usage(job, group_limit_bytes=1.2 * (1 << 30)).verdict
    assert verdict["fix"].startswith("There is no memory for more workers, so read less")


def test_workers_take_cores_from_a_model_on_the_cpu(virtual):
    job = with_cores(train(virtual, "spend(60)"), 3)
    assert with_usage(job, threads=1).verdict["fix_speedup"] == pytest.approx(90 / 32)
    verdict = with_usage(job, threads=3).verdict
    assert "num_workers=2" in verdict["fix"]
    assert "OMP_NUM_THREADS=1" in verdict["fix"]
    assert verdict["fix_speedup"] < 1.5


def test_the_loaders_pace_is_set_against_the_models(virtual):
    job = with_cores(train(virtual, "block(50)"), 2)
    loader = job.report["loader"]
    paces = (loader["made_batches_per_s"], loader["needed_batches_per_s"])
    assert paces == pytest.approx((20, 1000 / 30))
    assert "can make 20.0 batches a second; the model can take 33.3" in job.verdict["evidence"]


def test_a_long_wait_leads_though_no_worker_would_help(virtual):
    loader = "DataLoader(Data(), collate_fn=lambda rows: spend(10) or rows[0])"
    job = with_cores(train(virtual, "spend(10)", loader), 1)
    assert (job.verdict["kind"], job.verdict["severity"]) == ("INPUT_BOUND", "warning")
    assert "num_workers" not in job.verdict["fix"]


LIBRARY = """
    from whyidle.probe.stacks import frames
    def library(name, source):
        frames.declare_library(f"/{name}.py", name)
        module = {"__name__": name, "DataLoader": DataLoader}
        exec(compile(source, f"/{name}.py", "exec"), module)
        return module["make"]
    prepare = library("accelerate.data_loader", "make = lambda given: DataLoader(given.dataset)")
    trainer = library("transformers.trainer", "make = lambda data, then: then(DataLoader(data))")
    fit = library("skorch.net", "make = lambda data: DataLoader(data)")
    engine = library("deepspeed.runtime.dataloader", "make = lambda data: DataLoader(data)")
    Subclass = library(
        "monai.data", "class make(DataLoader):\\n def __init__(s, data): super().__init__(data)"
    )
    data = Data()
    DataLoader(data)  # One to look at a batch with, which feeds no step.
"""
OPTIONS = "num_workers=3, persistent_workers=True"


@pytest.mark.parametrize(
    ("loader", "fix"),
    [
        (
            "trainer(data, prepare)",
            "TrainingArguments(dataloader_num_workers=3, dataloader_persistent_workers=True)",
        ),
        ("fit(data)", f"{OPTIONS} for the DataLoader that skorch builds at LINE"),
        ("engine(data)", f"DataLoader({OPTIONS}) in place of DeepSpeed's own at LINE"),
        ("prepare(DataLoader(data))", f"DataLoader({OPTIONS}) at LINE"),
        ("Subclass(data)", f"DataLoader({OPTIONS}) at LINE"),
    ],
)
def test_advice_is_in_the_terms_of_whoever_built_the_loader(virtual, loader, fix):
    job = with_cores(train(virtual, "block(60)", loader, before=LIBRARY), 2)
    assert job.verdict["fix"] == fix.replace("LINE", job.line("# the loader"))


def test_a_hand_off_is_not_blamed_while_the_workers_set_the_pace(virtual):
    before = """
        net.ms = 2
        import support.virtual_workers
        support.virtual_workers.handoff_ms = 21
    """
    loader = "DataLoader(Data(), num_workers=3, collate_fn=lambda rows: rows[0])"
    job = virtual(
        DATA.format(batches=22, work="block(75)"),
        before,
        f"for x in {loader}:\n    learn(net, net(x))",
    )
    waits_ms = job.report["loader"]["wait_ms"]
    assert waits_ms["handoff"] > waits_ms["making"]
    assert job.said[0] == "INPUT_BOUND storage"
