"""Uneven tokens in real gloo jobs. Their rules are tested on traces, in test_traced_ranks.py."""

import pytest

RANKS = "from support.virtual_ranks import *"
EXPERTS = """
    class Layer(nn.Linear):
        def forward(self, x, sent, received, rank):
            mine = exchange(x, sent, received)
            time.sleep(len(mine) * seconds_per_token(rank))
            return super().forward(exchange(mine, received, sent))
    def train(rank):
        net = Layer(8, 8)
        optimizer = sgd(net)
        for step in range(12):
            sent = routed(step)
            learn(optimizer, net(torch.ones(100, 8), sent, [sent[rank]] * 2, rank))
    on_ranks(2, train)
"""
USUAL = """
    def routed(step): return [10, 90]
    def seconds_per_token(rank): return 0.0005
"""
EXCHANGES = {
    "splits": """
        def exchange(x, sent, received):
            out = x.new_empty(sum(received), 8)
            dist.all_to_all_single(out, x, received, sent)  # blame
            return out
    """,
    "arrays": """
        import numpy
        def exchange(x, sent, received):
            out = x.new_empty(sum(received), 8)
            splits = map(numpy.array, (received, sent))
            dist.all_to_all_single(out, x, *splits, async_op=True).wait()  # blame
            return out
    """,
    "functional": """
        from torch.distributed._functional_collectives import all_to_all_single
        def exchange(x, sent, received):
            return all_to_all_single(x, received, sent, dist.group.WORLD).wait()  # blame
    """,
}
TEXTS = """
    class Encoder(nn.Embedding):
        def forward(self, ids):
            time.sleep(ids.numel() / 8000)
            return super().forward(ids)
    def gather(rows):
        block(1)  # A loader that takes no time at all is not named.
        return torch.stack(rows)
    def train(rank):
        net = DDP(Encoder(1000, 8))
        optimizer = sgd(net)
        lengths = [200 if long_on(step) == rank else 20 for step in range(16) for _ in range(4)]
        texts = [torch.randint(1000, (each,)) for each in lengths]
        loader = DataLoader(texts, 4, collate_fn=gather)  # blame
        for ids in loader:
            learn(optimizer, net(ids))
    on_ranks(2, train)
"""


def blamed(verdict):
    return verdict["kind"], verdict["cause"], verdict["rank"]


@pytest.mark.parametrize(
    "form",
    ["splits", *(pytest.param(each, marks=pytest.mark.slow) for each in ("arrays", "functional"))],
)
def test_a_skewed_router(virtual, form):
    job = virtual(RANKS, USUAL, EXCHANGES[form], EXPERTS)
    assert blamed(job.verdict) == ("COMPUTE_STRAGGLER", "uneven_experts", 1)
    assert "gets 180 tokens" in job.verdict["evidence"]
    assert job.verdict["where"] == job.line()


@pytest.mark.slow
def test_a_router_that_drifts(virtual):
    fault = "def routed(step): return [[10, 90], [90, 10]][step % 2]"
    job = virtual(RANKS, USUAL, fault, EXCHANGES["splits"], EXPERTS)
    assert blamed(job.verdict) == ("COMPUTE_STRAGGLER", "uneven_experts", None)


@pytest.mark.slow
def test_a_slow_rank_with_even_experts(virtual):
    fault = """
        def routed(step): return [49, 51]
        def seconds_per_token(rank): return [0.0003, 0.001][rank]
    """
    verdict = virtual(RANKS, USUAL, fault, EXCHANGES["splits"], EXPERTS).verdict
    assert verdict["rank"] == 1
    assert verdict["cause"] != "uneven_experts"


@pytest.mark.slow
@pytest.mark.parametrize(("long_on", "rank"), [("step % 2", None), (1, 1)])
def test_texts_of_uneven_lengths(virtual, long_on, rank):
    job = virtual(RANKS, f"def long_on(step): return {long_on}", TEXTS)
    assert blamed(job.verdict) == ("COMPUTE_STRAGGLER", "uneven_tokens", rank)
    assert "800 tokens" in job.verdict["evidence"]
    assert job.verdict["where"] == job.line()
