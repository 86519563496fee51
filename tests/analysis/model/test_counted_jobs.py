"""A run's FLOPs are those of a formula worked out by hand."""

import pytest

TRANSFORMER = """
    from contextlib import nullcontext

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            return x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(10, 16)
            self.blocks = nn.ModuleList([Block(), Block()])

        def forward(self, x):
            spend(5)
            x = self.embed(x)
            for each in self.blocks:
                x = call(each, x)
            return x

    def by_hand(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def train(lengths, passes=1, context=nullcontext):
        net = Transformer()
        optimizer = sgd(net)
        for length in lengths:
            for _ in range(passes):
                with context():
                    loss = net(torch.randint(10, (3, length))).sum()
                loss.backward()
            optimizer.step()

    attend = F.scaled_dot_product_attention
    call = lambda block, x: block(x)
    """
# Without the decorators that import Dynamo, which takes seconds.
CHECKPOINT = """
    from torch.utils import checkpoint
    checkpoint.DefaultDeviceType.set_device_type("cpu")
    checkpoint._run_fn_with_dynamo_disabled = lambda function, *args: function(*args)
    call = lambda block, x: checkpoint.checkpoint.__wrapped__(block, x, use_reentrant={})
    """


def transformer_flops(length):
    return 2 * (2 * 3 * length * 16 * 64 + 4 * 3 * length * length * 16)


def test_attention_by_hand_under_autocast_with_accumulation(virtual):
    job = virtual(
        TRANSFORMER,
        "attend = by_hand",
        "train([12] * 12, passes=2, context=lambda: torch.autocast('cpu'))",
    )
    model = job.report["model"]
    assert model["flops_per_step"] == 2 * 3 * transformer_flops(12)
    assert (model["flops_basis"], model["dtype"]) == ("counted", "bfloat16")
    assert model["tflops_per_s"] == pytest.approx(model["flops_per_step"] / 1e10, rel=0.01)
    assert (model["mfu_pct"], model["recomputed_flops_per_step"]) == (None, 0)
    qkv = next(each for each in model["modules"] if each["name"] == "Transformer.blocks.*.qkv")
    assert (qkv["count"], qkv["flops"]) == (2, 2 * 2 * 3 * 2 * 36 * 16 * 48)
    assert not {"flops", "mfu"} & {gap["id"] for gap in job.report["not_measured"]}


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_recomputation_stands_apart(virtual, is_reentrant):
    job = virtual(TRANSFORMER, CHECKPOINT.format(is_reentrant), "train([12] * 12)")
    model = job.report["model"]
    assert model["flops_per_step"] == 3 * transformer_flops(12)
    # The other sort stops before each block's last product, whose output backward does not need.
    skipped = (not is_reentrant) * 2 * 2 * 36 * 16 * 16
    assert model["recomputed_flops_per_step"] == transformer_flops(12) - skipped


@pytest.mark.parametrize("attention", ["attend", "by_hand"])
def test_lengths_that_vary(virtual, attention):
    # The steps at each end, which may not be timed, have about the mean's FLOPs.
    lengths = [34] * 6 + [4, 20, 60] * 4 + [34]
    job = virtual(TRANSFORMER, f"attend = {attention}", f"train({lengths})")
    mean = sum(map(transformer_flops, (4, 20, 60))) / 3
    assert job.report["model"]["flops_per_step"] == pytest.approx(3 * mean, rel=0.02)


def test_convolutions_and_recurrent_layers(virtual):
    job = virtual("""
        class Mixed(nn.Module):
            def __init__(self):
                super().__init__()
                self.strided = nn.Conv2d(3, 4, 3, 2, 1)
                self.depthwise = nn.Conv2d(4, 4, 3, 1, 1, groups=4)
                self.frozen = nn.ConvTranspose2d(4, 4, 4, 2, 1).requires_grad_(False)
                self.weight = nn.Parameter(torch.randn(6, 4, 5))
                self.lstm = nn.LSTM(6, 5, bidirectional=True)

            def forward(self, x):
                spend(5)
                x = self.frozen(self.depthwise(self.strided(x)))
                x = F.conv1d(x.flatten(2), self.weight, stride=8, padding=2)
                return self.lstm(x.permute(2, 0, 1))[0]

        net = Mixed()
        optimizer = sgd(net)
        for _ in range(12):
            net(torch.randn(2, 3, 8, 8)).sum().backward()
            optimizer.step()
        """)
    with_one_gradient = 32 * 4 * 3 * 9 + 32 * 4 * 4 * 16
    with_both = 32 * 4 * 9 + 16 * 6 * 4 * 5 + 16 * 2 * 20 * (6 + 5)
    assert job.report["model"]["flops_per_step"] == 2 * (2 * with_one_gradient + 3 * with_both)


def test_the_encoder_s_fast_path_in_inference(virtual):
    job = virtual("""
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        net = nn.TransformerEncoder(layer, 2).eval()
        with torch.inference_mode():
            for x in DataLoader(torch.randn(36, 12, 16), batch_size=3):
                net(x)
                spend(5)
        """)
    mlps = 2 * 2 * 36 * 2 * 16 * 32
    assert job.report["model"]["flops_per_step"] == transformer_flops(12) + mlps


def test_a_gan_with_a_gradient_penalty(virtual):
    job = virtual("""
        generator, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 16), nn.Tanh())
        for_generator, for_critic = sgd(generator), sgd(critic)
        for _ in range(12):
            spend(5)
            real = torch.randn(2, 8, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            slope.square().sum().backward()
            for_critic.step()
            critic(generator(torch.randn(2, 4))).sum().backward()
            for_generator.step()
        """)
    model = job.report["model"]
    assert model["flops_per_step"] == 2 * (2 * 2 * 4 * 8) + (6 + 3) * (2 * 2 * 8 * 16)
    assert model["recomputed_flops_per_step"] == 0


def test_a_sparse_product_is_not_counted_as_a_dense_one(virtual):
    job = virtual("""
        class Graph(nn.Linear):
            def forward(self, x, edges):
                spend(5)
                return torch.mm(edges, super().forward(x))

        net, edges = Graph(8, 8), torch.eye(100).to_sparse()
        optimizer = sgd(net)
        for _ in range(12):
            net(torch.randn(100, 8), edges).sum().backward()
            optimizer.step()
        """)
    assert job.report["model"]["flops_per_step"] in (None, 2 * 2 * 100 * 8 * 8)
    assert job.report["model"]["flops_basis"] != "counted"
    assert any("aten::mm" in gap["why"] for gap in job.report["not_measured"])
