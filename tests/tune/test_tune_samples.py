"""A change to a loader is proved only if the same samples arrive."""

import json
import os
import sys

import pytest
from support import warm
from support.jobs import PRELUDE, Project, environment
from support.trials import BEST_LOCK

from whyidle.tune import same_batches, soundness
from whyidle.tune.sandbox.scratch import open_sandbox, trial
from whyidle.tune.trial import TrialResult

# One job has a loader for each case, so that torch is imported once for all of them.
DATA_SETS = """
import random, numpy as np
ROWS = np.random.default_rng(0).standard_normal((4000, 8)).astype("f4")
ROWS.tofile("rows.bin")

def unseeded_noise():
    return np.random.default_rng().normal(0, 0.1, 8).astype("f4")

class Rows(Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index], index % 2

class Augmented(Rows):
    def __getitem__(self, index):
        noise = torch.randn(8) + random.random() + np.random.rand()
        return {"x": torch.tensor(ROWS[index]) + noise, "name": f"row {index}"}

class Unseedable(Rows):
    def __getitem__(self, index):
        return ROWS[index] + unseeded_noise(), index % 2

class OpenFile(Rows):
    file = open("rows.bin", "rb", buffering=0)
    def __getitem__(self, index):
        self.file.seek(index * 32)
        return np.frombuffer(self.file.read(32).ljust(32), "f4") + unseeded_noise(), index % 2

class PositionedReads(OpenFile):
    def __getitem__(self, index):
        return np.frombuffer(os.pread(self.file.fileno(), 32, index * 32), "f4").copy(), index % 2

class SharedCursor(Rows):
    # As a connection to a server is shared, with no file to show it.
    cursor = multiprocessing.RawValue("i")
    def __getitem__(self, index):
        self.cursor.value = index
        time.sleep(0.001)
        return ROWS[self.cursor.value].copy(), index % 2

class UnseedableSharedCursor(SharedCursor):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] + unseeded_noise(), index % 2

class OwnGenerator(Rows):
    # Each forked worker would repeat the other's noise.
    generator = np.random.default_rng(0)
    def __getitem__(self, index):
        return ROWS[index] + self.generator.normal(0, 0.1, 8).astype("f4"), index % 2

class UnseededOwnGenerator(OwnGenerator):
    generator = np.random.default_rng()

class GeneratorOfEachWorker(OwnGenerator):
    def start_a_worker(self, _):
        self.generator = np.random.default_rng(torch.utils.data.get_worker_info().seed)

class BesideALog(Rows):
    log = open("log.csv", "a+", buffering=1)
    def __getitem__(self, index):
        time.sleep(0.001)
        return super().__getitem__(index)

class ChangesEachEpoch(Rows):
    epoch = 0
    def __getitem__(self, index):
        return ROWS[index] + self.epoch, index % 2

class Sharded(torch.utils.data.IterableDataset):
    def indices(self, first, step):
        return range(first, 96, step)
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for index in self.indices(*((info.id, info.num_workers) if info else (0, 1))):
            yield ROWS[index] + unseeded_noise(), index

class ShardsRepeat(Sharded):
    def indices(self, first, step):
        return range(96)

class ShardsDrop(Sharded):
    def indices(self, first, step):
        return range(first, 96, step * step)

class UnseededOrder(torch.utils.data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(4000)[:96].tolist())

for name in os.environ["DATA_SETS"].split():
    data = globals()[name]()
    order = None if isinstance(data, Sharded) else UnseededOrder()
    start = getattr(data, "start_a_worker", None)
    code = compile("DataLoader(data, 4, sampler=order, worker_init_fn=start)", f"{name}.py", "eval")
    plan["loader_line"] = os.path.abspath(f"{name}.py:1")
    plan["indices"] = json.loads(open("indices.json").read()).get(name, {})
    loader = eval(code)
    for data.epoch in range(2):
        for batch in loader:
            print("step", file=BesideALog.log)
"""
FAULTS = {
    "Rows": None,
    "Augmented": None,
    "Unseedable": None,
    "PositionedReads": None,
    "GeneratorOfEachWorker": None,
    "BesideALog": None,
    "Sharded": None,
    "OpenFile": "its workers share one offset in rows.bin",
    "SharedCursor": "its samples differ",
    "UnseedableSharedCursor": "its samples differ",
    "OwnGenerator": "its workers repeat one random generator",
    "UnseededOwnGenerator": "its workers repeat one random generator",
    "ChangesEachEpoch": "its samples differ",
    "ShardsRepeat": "its workers repeat",
    "ShardsDrop": "a pass has 48 samples, not 96",
}
CHANGES = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """Two baselines and a changed trial, each as a `TrialResult` for every data set."""
    project = Project(tmp_path_factory.mktemp("samples"))
    project.write(PRELUDE, "from whyidle.probe.trial.plan import plan", DATA_SETS)
    plan = {"loader_line": None, "sharded": ["Sharded", "ShardsRepeat", "ShardsDrop"]}
    plan |= {"steps": 8, "least_s": 0, "most_s": 60, "indices": {}}

    def run(changes, first):
        indices = {name: measured.indices for name, measured in first.items()}
        project.write(json.dumps(indices), name="indices.json")
        command = [sys.executable, "train.py"]
        with trial(command, {**plan, "changes": changes}, sandbox, lambda: True) as ended:
            assert ended.returncode == 0, ended.output
        lines = {name: f"{project.path}/{name}.py:1" for name in FAULTS}
        return {
            name: TrialResult(
                changes,
                1,
                None,
                (),
                None,
                ended.events,
                [batch for batch in ended.batches if batch["line"] == line],
                line,
            )
            for name, line in lines.items()
        }

    with pytest.MonkeyPatch.context() as patch, open_sandbox(BEST_LOCK, [], print) as sandbox:
        patch.chdir(project.path)
        patch.setattr("subprocess.Popen", warm.popen)
        patch.setattr(os, "environ", environment(DATA_SETS=" ".join(FAULTS)))
        first = run({}, {})
        return first, run({}, first), run(CHANGES, first)


def test_workers_are_sound_only_if_they_deliver_the_baseline_s_samples(trials):
    first, second, changed = trials
    for name, expected in FAULTS.items():
        fault = same_batches.fault([first[name], second[name]], [changed[name]])
        assert fault is None if expected is None else str(fault).startswith(expected), name

    # Only what was not compared exactly gets a caveat.
    sound = [name for name, fault in FAULTS.items() if fault is None]
    with_caveats = [
        name for name in sound if any(same_batches.caveats([first[name]], [changed[name]]))
    ]
    assert with_caveats == ["Unseedable", "Sharded"]


def test_a_data_set_that_keeps_one_file_open_gets_no_workers(project, measure):
    project.write(
        PRELUDE,
        """
        open("records.bin", "wb").write(os.urandom(64_000))
        class Records(Dataset):
            file = open("records.bin", "rb", buffering=0)
            def __len__(self):
                return 8000
            def __getitem__(self, index):
                self.file.seek(index * 8)
                time.sleep(0.003)
                return torch.tensor(list(self.file.read(8).ljust(8))) / 255
        for x in DataLoader(Records(), 4, shuffle=True):
            model(x).sum().backward()
        """,
    )
    first = measure({})
    assert "records.bin" in soundness.flaw([first], [measure({"num_workers": 2}, first)])


def test_a_loader_that_a_change_makes_the_quicker_of_two_is_still_compared(project, measure):
    project.write(
        PRELUDE,
        """
        def slow_batches(delay_s):
            return dict(batch_size=4, collate_fn=lambda rows: time.sleep(delay_s) or rows[0])
        tuned = DataLoader(torch.randn(400, 8), **slow_batches(0.06))
        other = DataLoader(torch.randn(400, 8), **slow_batches(0.03))
        for x, y in zip(tuned, other):
            model(x + y).sum().backward()
        """,
    )
    first = measure({})
    changed = measure({"num_workers": 4}, first)
    assert changed.loader_line != first.loader_line and soundness.flaw([first], [changed]) is None
