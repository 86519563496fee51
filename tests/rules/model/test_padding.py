"""Padding is measured however a job pads, and the advice gains what is forecast."""

import pytest
from support.jobs import need_the_simulator

from whyidle.analysis.facts import Facts
from whyidle.analysis.sources import Sources

# Each batch holds rows of 5, 8, 11 and 14 tokens. A step costs 1 ms for each position.
TEXT = """
    texts = [torch.randint(2, 500, (length,)) for length in (5, 8, 11, 14)] * 12

    class Tagger(nn.Embedding):
        def forward(self, input_ids, *others, **named):
            if input_ids.is_cpu:
                compute(input_ids.numel())
            else:
                compute(launches_ms)
                simulator.stream.launch(input_ids.numel() / 1000)
            return super().forward(input_ids)

    launches_ms = 0.1

    def padded(rows, width=76, pad_id=0):
        return torch.stack([F.pad(row, (0, width - len(row)), value=pad_id) for row in rows])

    def train(batches, net=None, device="cpu"):
        net = (net or Tagger(500, 2)).to(device)
        optimizer = sgd(net)
        for batch in batches:
            if isinstance(batch, dict):
                y = net(**batch)
            else:
                y = net(*batch)  # calls
            (0 * y).sum().backward()
            optimizer.step()

    ids, lengths = padded(texts[:4]), torch.tensor([5, 8, 11, 14])
    packed = torch.cat(texts[:8])[None]
"""


def padding_of(job):
    padding = Facts(Sources(run=job.run)).rank.steady.work.padding
    return padding and (padding.share, padding.longest)


def finding_of(job):
    return next((each for each in job.report["findings"] if each["cause"] == "padding"), None)


PADDED = (0.875, 14)
BATCHES = {
    "a mask that is set on padding": ("dict(input_ids=ids, key_padding_mask=ids == 0)", PADDED),
    "a pad id on the left, with no mask": ("[padded(texts[:4], pad_id=1).flip(1)]", PADDED),
    "Longformer's global tokens": (
        "dict(input_ids=ids, attention_mask=ids > 0, global_attention_mask=ids == ids[:, :1])",
        PADDED,
    ),
    "lengths from before the rows were cut": (
        "dict(input_ids=ids[:, :5], lengths=lengths)",
        (0, 5),
    ),
    "a prompt's labels": ("[packed, packed.masked_fill(torch.arange(76) < 60, -100)]", (0, 76)),
    "black pixels": ("[(torch.arange(76) % 19 == 9).long().repeat(4, 1)]", None),
    "ids that are all alike": ("[torch.ones_like(ids)]", None),
}


@pytest.mark.parametrize("name", BATCHES)
def test_the_share_of_padding(virtual, name):
    batch, expected = BATCHES[name]
    job = virtual(TEXT, f"train([{batch}] * 9)")
    assert padding_of(job) == expected
    assert bool(finding_of(job)) == (expected == PADDED)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("frames", PADDED),
        ("frames[:, :14].transpose(1, 2)", None),  # As a Conv1d takes them.
        ("torch.rand(4, 14 * 160)", None),  # Samples of sound, where the lengths count frames.
    ],
)
def test_named_lengths_must_fit_the_features(virtual, features, expected):
    job = virtual(
        TEXT,
        f"""
        class Listener(nn.Linear):
            def forward(self, features, input_lengths):
                compute(5)
                return self.weight * features.sum()
        frames = torch.rand(4, 76, 80) * (ids > 0)[:, :, None]
        train([dict(features={features}, input_lengths=lengths)] * 9, Listener(1, 1))
        """,
    )
    assert padding_of(job) == expected


@pytest.mark.parametrize("batch", ["[ids]", "[ids, lengths]"])
def test_a_batch_on_a_device_is_read_without_a_sync(virtual, batch):
    need_the_simulator()
    job = virtual(
        TEXT,
        f"train([[x.to('sim') for x in {batch}]] * 12, device='sim')",
        "assert simulator.stream.synchronize_calls == 0",
    )
    assert padding_of(job) == PADDED
    assert bool(job.report["steps"]["tokens_per_s"]) == ("lengths" in batch)
    assert job.verdict["where"] == job.line("# calls")
    assert job.verdict["fix_speedup"] == pytest.approx(76 / 14, rel=0.1)


def test_less_padding_gains_nothing_while_launches_set_the_pace(virtual):
    need_the_simulator()
    job = virtual(TEXT, "launches_ms = 300", "train([[ids.to('sim')]] * 9, device='sim')")
    assert padding_of(job) == PADDED
    assert finding_of(job) is None


def test_each_piece_of_advice_gains_what_is_forecast(virtual):
    def job(width, order):
        return virtual(
            TEXT,
            f"""
            texts = {order}([torch.randint(2, 500, (n,)) for n in (4, 4, 4, 20)] * 12, key=len)
            def collate(rows):
                spend(0.1)
                width = {width}
                ids = torch.stack([F.pad(row, (0, width - len(row))) for row in rows])  # blame
                return dict(input_ids=ids, attention_mask=ids != 0)
            train(DataLoader(texts, 4, collate_fn=collate))
            """,
        )

    as_they_come = "(lambda texts, key: texts)"
    fixed = job(100, as_they_come)
    longest = job("max(map(len, rows))", as_they_come)
    grouped = job(
        "max(map(len, rows))",
        "(lambda texts, key: [t for i in range(3) for t in sorted(texts[:16], key=key)])",
    )
    assert fixed.verdict["where"] == fixed.line()
    assert "pad_sequence" in fixed.verdict["fix"]
    assert fixed.verdict["fix_speedup"] == pytest.approx(fixed.step_ms / longest.step_ms, rel=0.05)
    assert "similar length" in longest.verdict["fix"]
    gained = longest.step_ms / grouped.step_ms
    assert longest.verdict["fix_speedup"] == pytest.approx(gained, rel=0.25)
    assert finding_of(grouped) is None


def test_padding_that_the_model_does_not_work_on_is_no_fault(virtual):
    cut = virtual(
        TEXT,
        "train([x[:, :14]] for x, _ in DataLoader([(ids, lengths)] * 9, None))",
    )
    assert padding_of(cut) is None
    unpads = virtual(
        TEXT,
        """
        class Packs(Tagger):
            def forward(self, ids, lengths):
                x = super().forward(ids)
                return nn.utils.rnn.pack_padded_sequence(x, lengths, True, False).data
        train([[ids, lengths]] * 12, Packs(500, 2))
        """,
    )
    assert padding_of(unpads) == PADDED
    assert finding_of(unpads) is None


def test_time_first_ids_of_a_recurrent_model(virtual):
    job = virtual(
        TEXT,
        """
        words = nn.Embedding(500, 2)
        words.register_forward_hook(lambda *_: compute(10))
        net = nn.Sequential(words, nn.GRU(2, 2))
        net.register_forward_hook(lambda module, inputs, outputs: outputs[0])
        train([[padded(texts[:4], 28).t()]] * 9, net)
        """,
    )
    assert padding_of(job) == (1 - 9.5 / 28, 14)
