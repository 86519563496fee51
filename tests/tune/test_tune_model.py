"""`tune --numerics` changes how the optimizer and a model of transformers are set up."""

import importlib.util
from dataclasses import replace

import pytest
from support.jobs import PRELUDE

from whyidle.changes import ALTER_NUMERICS
from whyidle.tune import soundness
from whyidle.tune.candidates import _possible, candidates_for
from whyidle.tune.diff import edits_for

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="needs transformers"
)

LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
sizes = dict(vocab_size=16, hidden_size=8, intermediate_size=8, num_attention_heads=2)
llama = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, attn_implementation="eager"))
ids = torch.randint(3, 16, (2, 4))
"""
TRAINING = """
net = nn.Sequential(llama)
llama.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
for _ in range(99):
    net(ids).logits.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    has_sdpa = llama.config._attn_implementation == "sdpa"
    assert bool(optimizer.defaults["fused"]) == has_sdpa != llama.is_gradient_checkpointing
"""
GENERATING = """
for _ in range(99):
    llama.generate(ids, max_new_tokens=2, use_cache=False)
"""
CHANGES = dict.fromkeys(("fused_optimizer", "sdpa", "no_checkpointing"), True)


def test_the_trial_and_the_diff_make_the_same_changes(project, measure):
    project.write(PRELUDE, LLAMA, TRAINING)
    first = measure({})
    assert _possible({**CHANGES, "use_cache": True}, first, True) == CHANGES
    assert not _possible(CHANGES, first, False)
    tried = {name for idea in candidates_for(first, False) for name in idea.changes}
    assert tried.isdisjoint(ALTER_NUMERICS)

    changed = measure(CHANGES, first)
    assert changed.rank.process.notes("optimizer_setup")[0]["implementation"] == "fused"
    assert soundness.flaw([first], [changed]) is None
    diff, by_hand, _ = edits_for(changed, None)
    assert project.call("git", "apply", input=diff).returncode == 0 and not by_hand
    assert "+net.get_submodule('0').set_attn_implementation(\"sdpa\")" in diff
    assert "foreach=None, fused=True)" in diff and "-llama.gradient_checkpointing_enable()" in diff


def test_a_cache_is_checked_by_the_generated_tokens(project, measure):
    project.write(PRELUDE, LLAMA, GENERATING)
    first = measure({})
    assert {"use_cache": True} in [idea.changes for idea in candidates_for(first, True)]
    changed = measure({"use_cache": True}, first)
    assert soundness.flaw([first], [changed]) is None
    assert "use_cache=True)" in edits_for(changed, None)[0]
    other = replace(changed, events=[{"event": "generated", "index": 0, "checksum": 1}])
    assert soundness.flaw([first], [other]) == "it generates other tokens"
    assert "from run to run" in soundness.flaw([first, other], [changed])
