"""Streams whose shards leave workers idle, and look-alikes whose workers all have data."""

import numpy as np
import pytest
from test_loader_causes import with_cores

from whyidle.analysis.loader.shards import Shares

STREAM = """
    import support.virtual_workers
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            me = torch.utils.data.get_worker_info()
            for batches in {shards}[me.id :: me.num_workers]:
                for _ in range(batches):
                    {work}  # blame
                    yield torch.ones(4, 8)
    net = Net(10)
    loader = DataLoader(Stream(), None, num_workers={workers}, persistent_workers={persistent})
    for epoch in range({epochs}):
        for x in itertools.islice(loader, {stop}):
            learn(net, net(x))
"""


def stream(virtual, shards, workers, work="block(60)", epochs=1, persistent=False, stop=None):
    return with_cores(virtual("import itertools", STREAM.format(**locals())), 8)


@pytest.mark.parametrize(
    ("shards", "even", "options", "says"),
    [
        ([36], [12] * 3, {}, "Only 1 of 3 workers makes"),
        ([30, 3, 3], [12] * 3, {"work": "spend(60)"}, "only 1.2 of 3 make"),
        ([0, 12], [6] * 2, {"epochs": 3}, "Only 1 of 2 workers makes"),
        ([6] * 3, [9] * 2, {"epochs": 3, "persistent": True}, "only 1.5 of 2 make"),
        ([99] * 2, [99] * 5, {"stop": 60}, "Only 2 of 5 workers make"),
    ],
)
def test_too_few_or_uneven_shards(virtual, shards, even, options, says):
    job = stream(virtual, shards, len(even), **options)
    verdict = job.verdict
    assert (job.said[0], verdict["where"]) == ("INPUT_BOUND idle_workers", job.line())
    assert says in verdict["evidence"]
    assert "more shards" in verdict["fix"]
    assert job.report["loader"]["wait_ms"]["handoff"] == pytest.approx(0, abs=0.1)
    assert job.report["loader"]["made_batches_per_s"] == pytest.approx(1000 / job.step_ms, rel=0.1)

    fixed = stream(virtual, even, len(even), **options)
    assert "INPUT_BOUND idle_workers" not in fixed.said
    least, most = verdict["fix_speedup_range"]
    assert least <= job.step_ms / fixed.step_ms <= most
    assert verdict["fix_speedup"] == pytest.approx(job.step_ms / fixed.step_ms, rel=0.1)


def test_idle_workers_that_would_find_no_core_are_not_the_cause(virtual):
    job = with_cores(stream(virtual, [20], 2, work="spend(60)"), 1)
    assert job.said[0] == "INPUT_BOUND preprocessing"
    assert job.verdict["fix"].startswith("The cores are full")


def test_idle_workers_do_no_harm_if_one_keeps_up(virtual):
    assert stream(virtual, [20], 2, work="block(5)").said == ["COMPUTE_BOUND"]


def test_a_pass_with_fewer_batches_than_workers_has_nothing_to_split(virtual):
    job = stream(virtual, [1, 1], 3, epochs=8, persistent=True)
    assert "INPUT_BOUND idle_workers" not in job.said
    assert "num_workers" not in job.verdict["fix"]


def test_nor_has_a_short_pass_over_a_map(virtual):
    job = virtual("""
        import support.virtual_workers
        net = Net(10)
        gather = lambda rows: block(60) or torch.stack(rows)
        loader = batches(1, num_workers=2, persistent_workers=True, collate_fn=gather)
        for epoch in range(14):
            for x in loader:
                learn(net, net(x))
    """)
    assert job.said[0] == "INPUT_BOUND collate"
    assert "num_workers" not in job.verdict["fix"]


def test_batches_come_from_each_worker_with_data_in_turn():
    shares = Shares(np.array([1, np.inf, 0, 3]))
    assert shares.place_of(1, np.arange(5)).tolist() == [1, 3, 5, 7, 8]
    assert shares.place_of(3, np.arange(4)).tolist() == [2, 4, 6, -1]
    assert shares.busy_at(np.arange(9)).tolist() == [3, 3, 3, 2, 2, 2, 2, 1, 1]
