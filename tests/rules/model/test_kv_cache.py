"""Decoding with no cache is found in its usual forms, and told from inputs that merely grow."""

import pytest
from support.jobs import need_the_simulator

# A call costs 2 ms, and 0.5 ms for each token of each row.
DECODER = """
    class GPT(nn.Embedding):
        def forward(self, *inputs):
            work_ms = 2 + sum(ids.numel() for ids in inputs) / 2
            if inputs[0].is_cpu:
                compute(work_ms)
            else:
                compute(launches_ms)
                simulator.stream.launch(work_ms / 1000)
            return super().forward(inputs[-1])

    gpt, launches_ms = GPT(50, 2), 0.1

    @torch.no_grad()
    def generate(rows=1, prompt=1, tokens=40, window=999, source=(), device="cpu"):
        ids = torch.randint(50, (rows, prompt)).to(device)
        new = torch.randint(50, (tokens, rows, 1)).to(device)
        for token in new:
            gpt(*source, ids[:, -window:])  # blame
            ids = torch.cat([ids, token], 1)
"""
# The job, and what a call would cost with a cache.
FORMS = {
    "one long request": ("generate(tokens=80)", 2.5),
    "batches": ("for _ in range(3): generate(rows=4, prompt=3, tokens=20)", 4),
    "a window": ("generate(tokens=60, window=12)", 2.5),
    "an encoder-decoder": ("generate(source=[torch.randint(50, (1, 20))])", 2.5),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_forecast_is_of_a_call_with_one_token(virtual, name):
    line, cached_ms = FORMS[name]
    job = virtual(DECODER, line)
    assert job.said[0] == "MODEL_INEFFICIENT no_kv_cache"
    assert not [said for said in job.said if "SLOWING_DOWN" in said]
    assert job.verdict["where"] == job.line()
    assert job.verdict["fix_speedup"] == pytest.approx(job.step_ms / cached_ms, rel=0.25)
    assert ("not exact" in job.verdict["fix"]) == (name == "a window")


def test_a_long_prompt_with_few_new_tokens(virtual):
    job = virtual(DECODER, "for _ in range(4): generate(prompt=100, tokens=5)")
    assert job.said[0] == "MODEL_INEFFICIENT no_kv_cache"
    assert job.verdict["fix_speedup"] < 7  # Each request still runs its prompt once.


LOOK_ALIKES = {
    "a cache": "for _ in range(3): generate(window=1, tokens=20)",
    "sorted texts": """
        with torch.no_grad():
            for length in range(20, 60):
                gpt(F.pad(torch.randint(50, (2, length - 18)), (18, 0), value=7))
    """,
    "a curriculum": """
        text, optimizer = torch.randint(50, (2, 60)), sgd(gpt.eval())
        for length in range(4, 40):
            gpt(text[:, :length]).sum().backward()
            optimizer.step()
    """,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(virtual, name):
    assert "MODEL_INEFFICIENT no_kv_cache" not in virtual(DECODER, LOOK_ALIKES[name]).said


@pytest.mark.parametrize(("launches_ms", "is_found"), [(0.1, True), (30, False)])
def test_a_cache_gains_nothing_while_launches_set_the_pace(virtual, launches_ms, is_found):
    need_the_simulator()
    job = virtual(
        DECODER,
        f"gpt, launches_ms = gpt.to('sim'), {launches_ms}",
        "generate(device='sim')",
        "assert simulator.stream.synchronize_calls == 0",
    )
    assert ("MODEL_INEFFICIENT no_kv_cache" in job.said) == is_found
