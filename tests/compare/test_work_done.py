"""Samples and real tokens are counted rightly, and `compare` gives a ratio only for equal work."""

import json
from statistics import fmean

import numpy as np
import pytest
from support.jobs import need_the_simulator
from test_compare import made_up

from whyidle.compare.verdict import compare
from whyidle.readers.upgrade import upgrade_summary

# 24 steps of 4 sentences, of 9.5 tokens on average. A step costs 1 ms for each padded position.
TEXT = """
    from torch.nn.utils import rnn
    sentences = [torch.randint(1, 500, (length,)) for length in (5, 8, 11, 14)] * 24

    class Tagger(nn.Embedding):
        def forward(self, input_ids, *others, **named):
            compute(input_ids.numel())
            return super().forward(input_ids)

    def padded(rows, width=14):
        return torch.stack([F.pad(row, (0, width - len(row))) for row in rows])

    def with_mask(ids):
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    def train(batches, call=lambda net, batch: net(**batch), device="cpu"):
        net = Tagger(500, 2).to(device)
        optimizer = sgd(net)
        for batch in batches:
            (0 * call(net, batch)).sum().backward()
            optimizer.step()

    def by_loader(collate, size=4):
        return DataLoader(sentences, size, collate_fn=collate)

    def ids_only(net, batch):
        return net(batch[0])
"""


def per_step(report, rate):
    steps = report["steps"]
    return steps[rate] and pytest.approx(steps[rate] * steps["time_ms"]["mean"] / 1000)


def judged(before, after):
    found = compare([before], [after], limit_pct=5)
    if found["speedup"] is None:
        assert (found["verdict"], found["gate"]["result"]) == ("INCONCLUSIVE", "inconclusive")
        return found["warnings"][0]
    return found["verdict"], found["per"], pytest.approx(found["speedup"], rel=0.02)


def as_an_older_release_stored(report):
    stored = json.loads(json.dumps(report))
    del stored["work"]
    stored["steps"]["tokens_per_s"] = None
    return upgrade_summary(stored)


def test_padding_is_not_work(virtual):
    def report(line):
        return virtual(TEXT, line).report

    longest = report("train(by_loader(lambda rows: with_mask(padded(rows))))")
    most = report("train(by_loader(lambda rows: with_mask(padded(rows, 70))))")
    assert (per_step(most, "samples_per_s"), per_step(most, "tokens_per_s")) == (4, 38)
    assert judged(most, longest) == ("IMPROVEMENT", "token", 5)
    assert judged(most, most) == ("EQUIVALENT", "token", 1)

    packed = report("train([[torch.cat(sentences[:8]).view(2, 38)]] * 12, ids_only)")
    assert packed["steps"]["tokens_per_s"] is None
    assert judged(longest, packed) == ("IMPROVEMENT", "token", 56 / 38)
    longer = report("train([[torch.cat(sentences[:8]).view(1, 76)]] * 12, ids_only)")
    assert judged(packed, longer) == ("EQUIVALENT", "token", 1)

    unmasked = report("train([[padded(sentences[:2], 38)]] * 12, ids_only)")
    for other in (longest, packed):
        assert "whyidle.step(tokens=)" in judged(unmasked, other)
    assert judged(unmasked, unmasked) == ("EQUIVALENT", "sample", 1)

    assert "older release" in judged(as_an_older_release_stored(most), longest)
    assert judged(as_an_older_release_stored(most), most) == ("EQUIVALENT", "sample", 1)


BATCHES = {
    "a mask with no name, beside labels and segments": ("(ids, ids, 0 * ids, ids != 0)", 38),
    "a mask of the padding, on the left": ("(ids.flip(1), ids.flip(1) == 0)", 38),
    "lengths with no name, after classes": ("(ids, torch.tensor([1, 2, 2, 1]), lengths)", 38),
    "lengths of time-first ids": ("(ids.t(), lengths)", 38),
    "one flattened row": ("(torch.cat(rows)[None], {'position_ids': torch.cat(rows)[None]})", 38),
    "classes": ("(ids, torch.tensor([1, 2, 2, 1]))", None),
    "tags": ("(ids, ids % 2)", None),
    "a causal mask": ("(ids, {'attention_mask': torch.ones(14, 14).tril().bool()})", None),
}


@pytest.mark.parametrize("name", BATCHES)
def test_real_tokens_are_found_as_the_loader_yields_them(virtual, name):
    batch, tokens = BATCHES[name]
    job = virtual(
        TEXT,
        f"""
        def collate(rows):
            ids, lengths = padded(rows), torch.tensor(list(map(len, rows)))
            return {batch}
        train(by_loader(collate), ids_only)
        """,
    )
    report = job.report
    assert (per_step(report, "samples_per_s"), per_step(report, "tokens_per_s")) == (4, tokens)


def test_a_long_runs_tokens_come_from_a_sample_and_leave_validation_out(virtual):
    job = virtual(
        TEXT,
        """
        net = Tagger(500, 2)
        optimizer = sgd(net)
        sentences = sorted(sentences * 4, key=len)
        for batch in by_loader(lambda rows: with_mask(padded(rows)), 1):
            net(**batch).sum().backward()
            optimizer.step()
            if batch["input_ids"][0, 0] % 2 and torch.rand(()) < 0.1:
                with torch.no_grad():
                    for batch in DataLoader([with_mask(torch.ones(1, 99).long())] * 2, None):
                        net(**batch)
        """,
    )
    assert len(job.run.processes[0].notes("tokens")) < 300
    steps = job.report["steps"]
    assert steps["tokens_per_s"] / steps["samples_per_s"] == pytest.approx(9.5, rel=0.03)


def test_a_mask_on_a_device_is_counted_without_a_sync(virtual):
    need_the_simulator()
    job = virtual(
        TEXT,
        """
        batch = {name: x.to("sim") for name, x in with_mask(padded(sentences[:4], 70)).items()}
        train([batch] * 12, device="sim")
        assert simulator.stream.synchronize_calls == 0
        """,
    )
    assert per_step(job.report, "tokens_per_s") == 38


SEQUENCES = """
    from torch.nn.utils import rnn

    class Chain(nn.Module):
        def __init__(self, *parts, between=lambda x: x):
            super().__init__()
            self.first, self.second = parts
            self.between = between

        def forward(self, x, *others):
            return self.second(self.between(self.first(x)))

    def train(modules, batches, call=None):
        optimizer = sgd(nn.ModuleList(modules))
        for batch in batches:
            y = (call or modules[0])(*batch)
            while isinstance(y, tuple):
                y = y[0]
            (0 * y).sum().backward()
            compute(10)
            optimizer.step()

    words, lstm = nn.Embedding(9, 4), nn.LSTM(4, 4)
    ids, series = torch.randint(9, (7, 3)), torch.randn(7, 3, 4)
"""
LAYOUTS = {
    "time first": (3, "train([lstm], [[series]] * 6)"),
    "batch first": (7, "train([nn.GRU(4, 4, batch_first=True)], [[series]] * 6)"),
    "behind an embedding": (3, "train([Chain(words, lstm)], [[ids]] * 6)"),
    "transposed inside": (
        7,
        "train([Chain(words, lstm, between=lambda x: x.transpose(0, 1))], [[ids]] * 6)",
    ),
    "called apart": (3, "train([words, lstm], [[ids]] * 6, lambda x: lstm(words(x)))"),
    "a transformer, from a loader of ready batches": (
        3,
        "train([Chain(words, nn.TransformerEncoderLayer(4, 2, 4))], DataLoader([[ids]] * 6, None))",
    ),
    "packed": (3, "train([lstm], [[rnn.pack_padded_sequence(series, [7, 5, 2])]] * 6)"),
    "one sequence": (1, "train([lstm], [[series[:, 0]]] * 6)"),
    "one vector": (1, "train([model], [[torch.ones(8)]] * 6)"),
    "a graph": (None, "train([Chain(model, model)], [[torch.ones(7, 8), ids.t()[:2]]] * 6)"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_batch_dimension(virtual, name):
    samples, line = LAYOUTS[name]
    report = virtual(SEQUENCES, line).report
    assert per_step(report, "samples_per_s") == samples
    assert per_step(report, "tokens_per_s") == {"packed": 14}.get(name)


def test_a_larger_batch_is_more_work_and_a_smaller_input_is_other_work(virtual):
    def report(shape, more=""):
        loop = f"train([lstm], [[torch.ones{shape}]] * 8, lambda x: [{more}lstm(x)][-1])"
        return virtual(SEQUENCES, "import whyidle", loop).report

    small = report((7, 2, 4))
    large = report((7, 8, 4))
    assert judged(small, large) == ("IMPROVEMENT", "sample", 4)
    assert large["conditions"]["input"] == "7 x N x 4 of float32"
    assert "older release" in judged(as_an_older_release_stored(small), small)
    assert "whyidle.step(samples=)" in judged(large, report((3, 8, 4)))
    declared = (report((length, 8, 4), "whyidle.step(samples=8), ") for length in (7, 3))
    assert judged(*declared) == ("EQUIVALENT", "sample", 1)


def test_accumulation_and_environments(virtual):
    def report(environments=1, batch=32, micro_batches=1):
        return virtual(f"""
            net = Net(0)
            for step in range(12):
                with torch.no_grad():
                    net(torch.ones({environments}, 8))
                    net(torch.ones({batch}, 8))
                compute(10)
                for _ in range({micro_batches}):
                    net(torch.ones({batch // micro_batches}, 8)).sum().backward()
                net.optimizer.step()
        """).report

    first = report()
    assert judged(first, report(micro_batches=4)) == ("EQUIVALENT", "sample", 1)
    assert "more environments" in judged(first, report(environments=8))
    assert judged(first, report(environments=2, batch=64)) == ("IMPROVEMENT", "sample", 2)


def test_lengths_that_differ_by_chance_are_the_same_work(virtual):
    def report(seed):
        shuffled = f"torch.manual_seed({seed})\npicks = torch.randint(4, (12,)).tolist()"
        loop = "train([with_mask(padded([sentences[at]])) for at in picks])"
        return virtual(TEXT, shuffled, loop).report

    first, second = report(0), report(1)
    assert first["steps"]["tokens_per_s"] != pytest.approx(second["steps"]["tokens_per_s"], 0.02)
    assert judged(first, second) == ("EQUIVALENT", "sample", 1)


def stalling(steps, at):
    step_ms = np.full(steps, 50.0)
    step_ms[list(at)] += 1000
    return made_up(step_ms)


@pytest.mark.parametrize(
    ("steps", "at", "verdict"),
    [
        (59, (18, 38, 58), "IMPROVEMENT"),
        (130, (10, 50, 91, 129), "IMPROVEMENT"),
        (100, (5, 25, 31, 45, 65, 85), "IMPROVEMENT"),
        (59, (3, 40, 47), "INCONCLUSIVE"),
        (200, (100, 110, 120), "INCONCLUSIVE"),
        (59, (19, 39), "INCONCLUSIVE"),
    ],
)
def test_only_a_regular_stall_is_no_noise(steps, at, verdict):
    before = stalling(steps, at)
    assert compare([before], [stalling(steps, ())], None)["verdict"] == verdict
    assert min(before["progress"]["stretches_ms"]) > 0


def test_runs_that_hold_one_stall_more_or_less_are_not_told_apart():
    runs = [stalling(steps, range(first, steps, 20)) for steps in (62, 79) for first in (0, 19)]
    found = [compare([before], [after], None) for before in runs for after in runs]
    assert {each["verdict"] for each in found} <= {"EQUIVALENT", "INCONCLUSIVE"}
    assert fmean(each["speedup_interval"][0] <= 1 for each in found) == 1
