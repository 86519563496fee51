"""FLOPs and modules' shares, in loops whose sampled steps are unlike the others."""

import pytest

LAYERS = """
    class Layer(nn.Linear):
        def __init__(self):
            super().__init__(8, 8, bias=False)

        def forward(self, x):
            compute(len(x))
            y = super().forward(x)
            if y.requires_grad:
                y.grad_fn.register_hook(lambda *_: compute(2 * len(x)))
            return y

    def update(net, output):
        output.sum().backward()
        optimizer.step()
"""
ROW_FLOPS = 2 * 8 * 8


def test_a_module_keeps_its_time_when_its_line_changes(virtual):
    source = """
        net = nn.Sequential(Layer())
        optimizer, x = sgd(net), torch.ones(4, 8)
        for step in range(8):
            update(net, net(x))
        for step in range(8):
            update(net, net(x))
    """
    first = virtual(LAYERS, source).report["model"]["modules"][0]
    assert (first["name"], first["time_pct"]) == ("Sequential.0", pytest.approx(100, abs=1))


def test_one_pause_in_the_only_timed_sample_sets_no_layer_apart(virtual):
    source = """
        net = nn.Sequential(Layer(), Layer(), Layer())
        net[1].register_forward_pre_hook(lambda *_: compute(50 * (step == 3)))
        optimizer, x = sgd(net), torch.ones(4, 8)
        for step in range(10):
            update(net, net(x))
    """
    assert virtual(LAYERS, source).report["model"]["modules"][0]["name"] == "Sequential.*"


def test_a_second_input_whose_length_varies_makes_flops_an_estimate(virtual):
    source = """
        class Timed(nn.Sequential):
            def forward(self, t, x):
                return super().forward(x)
        net = Timed(nn.Linear(8, 8, bias=False), Net(10))
        optimizer = sgd(net)
        for step in range(12):
            update(net, net(torch.ones(2), torch.ones(2 + 16 * (step % 2), 8)))
    """
    model = virtual(LAYERS, source).report["model"]
    assert model["flops_basis"] == "estimated"
    assert model["flops_per_step"] == pytest.approx(10 * 5 * ROW_FLOPS, rel=0.05)


def test_weights_that_are_unfrozen_later_are_allowed_for(virtual):
    source = """
        net = nn.Sequential(*[Layer() for _ in range(6)])
        optimizer, x = sgd(net), torch.ones(4, 8)
        for step in range(40):
            net[:-1].requires_grad_(step > 6)
            update(net, net(x))
    """
    model = virtual(LAYERS, source).report["model"]
    assert model["flops_basis"] == "estimated"
    assert model["flops_per_step"] == pytest.approx(4 * 17 * ROW_FLOPS, rel=0.25)


def test_a_head_that_skips_the_prompt_is_counted_by_calls(virtual):
    source = """
        class Decoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding(4, 8)
                self.body, self.lm_head = Layer(), Layer()

            def forward(self, ids):
                return self.lm_head(self.body(self.words(ids))[:, -1])
        import whyidle
        net = Decoder()
        with torch.no_grad():
            for request in range(6):
                for length in (20, 1, 1, 1, 1, 1):
                    net(torch.ones(1, length, dtype=torch.long))
                whyidle.step()
    """
    assert virtual(LAYERS, source).report["model"]["flops_per_step"] == (25 + 6) * ROW_FLOPS


def test_a_run_too_short_to_judge_has_its_flops(virtual):
    source = """
        net = Layer()
        optimizer, x = sgd(net), torch.ones(4, 8)
        for step in range(5):
            compute(200 * (step < 3))
            update(net, net(x))
    """
    job = virtual(LAYERS, source)
    assert job.said == ["INCOMPLETE_DATA"]
    assert job.report["model"]["flops_per_step"] == 4 * 2 * ROW_FLOPS
