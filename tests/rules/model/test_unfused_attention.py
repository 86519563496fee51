"""Attention by hand and on SDPA's math path, and what only looks like attention."""

from dataclasses import replace

import pytest
from support.corpus import CORPUS, needs_the_corpus
from support.profiles import SCOPE, claims, operator, profile_of, timed_by_size

import whyidle
from whyidle.analysis.facts import Facts
from whyidle.analysis.model.attention_sites import find_sites
from whyidle.analysis.sources import Sources
from whyidle.changes import SDPA
from whyidle.model.claims import Claim, Gain
from whyidle.model.kinds import MODEL_INEFFICIENT, Role
from whyidle.model.operators import Stage
from whyidle.rules.model.attention import unfused_attention

VARIANTS = """
from torch.nn.attention import SDPBackend, sdpa_kernel

sdpa = F.scaled_dot_product_attention
future = torch.ones(40, 40, dtype=torch.bool).triu(1)

class Variant(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(3, 40, 40))
        self.project = nn.Linear(4, 4)
        self.mix = nn.Linear(3, 3)
        self.route = nn.Linear(4, 40)

class Causal(Variant):
    def forward(self, x):
        scores = (x @ x.mT / 2).masked_fill(future, -1e9)
        weights = scores.softmax(-1)  # blame
        return weights @ self.project(x)

class Transposed(Variant):
    def forward(self, x):
        x = x.flatten(0, 1).mT
        scores = torch.einsum("bct,bcs->bts", x, x[..., :30])
        weights = (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1)
        return torch.einsum("bts,bcs->bct", weights, x[..., :30])

class Dropping(Variant):
    def forward(self, x):
        return F.dropout((x @ x.mT).softmax(-1), 0.1) @ x

class Biased(Variant):
    def forward(self, x):
        return (x @ x.mT + self.bias).softmax(-1) @ x

class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = x.permute(2, 1, 0, 3).flatten(2)
        return self.attention(x, x, x, attn_mask=future)[0]

class MathByDropout(Variant):
    def forward(self, x):
        return sdpa(x, x, x, dropout_p=0.1, is_causal=True)

class MathByDimensions(Variant):
    def forward(self, x):
        return sdpa(x[0], x[0], x[0])

class MathByMask(Variant):
    def forward(self, x):
        return sdpa(x, x, x, attn_mask=self.bias.detach())

class MathByBias(Variant):
    def forward(self, x):
        return sdpa(x, x, x, attn_mask=self.bias[None])

class MathBySwitch(Variant):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return sdpa(x, x, x)

class Fused(Variant):
    def forward(self, x):
        return sdpa(x, x, x, is_causal=True)

class Router(Variant):
    def forward(self, x):
        return self.route(x).softmax(-1) @ x

class Graph(Variant):
    def forward(self, x):
        x = x[0, 0]
        scores = F.leaky_relu(x @ x[:1].T + (x @ x[1:2].T).T)
        return scores.masked_fill(future, -1e9).softmax(-1) @ x

class Capped(Variant):
    def forward(self, x):
        return (x @ x.mT).tanh().softmax(-1) @ x

class Gated(Variant):
    def forward(self, x):
        return ((x @ x.mT).softmax(-1) * self.bias) @ x

class TalkingHeads(Variant):
    def forward(self, x):
        return self.mix((x @ x.mT).softmax(-1).movedim(1, -1)).movedim(-1, 1) @ x

class Linearized(Variant):
    def forward(self, x):
        return x.softmax(-1) @ (x.softmax(-2).mT @ x)

class Contrastive(Variant):
    def forward(self, x):
        return (x @ x.mT).softmax(-1).log()

class Every(nn.ModuleList):
    def forward(self, x):
        return sum(variant(x).sum() for variant in self)

model = Every([Stock(), *(variant() for variant in Variant.__subclasses__())])
optimizer = sgd(model)
x = torch.randn(2, 3, 40, 4, requires_grad=True)
for _ in range(10):
    model(x).backward()
    compute(1)
    optimizer.step()
"""
ADVICE = {
    "Causal": "F.scaled_dot_product_attention(q, k, v, attn_mask=mask)",
    "Transposed": "F.scaled_dot_product_attention(q, k, v),",
    "Dropping": "Set attention's dropout to 0",  # With it, SDPA would gain nothing on the CPU.
    "Biased": None,  # Nor with a bias that is trained.
    "MultiheadAttention": "Pass need_weights=False",
    "MathByDropout": "Set attention's dropout to 0",
    "MathByDimensions": "unsqueeze(1)",
    "MathByMask": "two dimensions or four",
    "MathByBias": "bias.detach()",
    "MathBySwitch": "Remove any sdpa_kernel(SDPBackend.MATH)",
}


def test_each_way_of_writing_attention_gets_its_own_fix_and_no_look_alike_is_found(virtual):
    job = virtual(VARIANTS)
    profile = Facts(Sources(job.run)).model.profile
    sites = {site.scope.module_class: site for site in find_sites(profile)}
    assert sites.keys() == ADVICE.keys()
    assert sites["Transposed"].sizes == (6, 40, 30, 4, 4)
    for name, advice in ADVICE.items():
        assert len([each for each in sites[name].operators if each.flops]) == 6, name
        own = tuple(each for each in profile.operators if each.scope.module_class == name)
        found = claims(unfused_attention, timed_by_size(replace(profile, operators=own)))
        if advice is None:
            assert not found
            continue
        assert advice in found[0].fixes[0].text, name
        assert (found[0].role is Role.TIP) == (name == "MathByBias")
        if name == "Causal":
            assert found[0].where == job.line()


def by_hand(keys=2048, size=64, times_ms=(1, 3, 1), **options):
    heads = 65536 // keys
    scores = (heads, keys, keys)
    return [
        operator("bmm", (heads, keys, size), (heads, size, keys), ms=times_ms[0], **options),
        operator("_softmax", scores, ms=times_ms[1], **options),
        operator("bmm", scores, (heads, keys, size), ms=times_ms[2], **options),
    ]


def test_the_gain_on_a_gpu_is_the_time_less_a_fused_kernels():
    (claim,) = claims(unfused_attention, profile_of(by_hand(), 10))
    fused_ms = 4 * 32 * 2048**2 * 64 / (0.3 * 989.4e9)
    assert claim.gain.ms == pytest.approx(5 - fused_ms, abs=0.02)
    assert claim.gain.least_ms < claim.gain.ms < claim.gain.most_ms < 5
    assert claims(unfused_attention, profile_of(by_hand(), 65))
    assert not claims(unfused_attention, profile_of(by_hand(), 75))


def test_a_card_that_is_not_known_is_judged_by_the_jobs_fastest_product():
    layer = operator("mm", (8192, 4096), (4096, 8192), ms=0.8)
    (claim,) = claims(unfused_attention, profile_of([layer, *by_hand()], 10, "A card of next year"))
    assert claim.gain.ms == pytest.approx(4.87, abs=0.02)


@pytest.mark.parametrize(
    "profile",
    [
        profile_of(by_hand(keys=32), 10),
        profile_of(by_hand(dtype="float64"), 10),
        profile_of(by_hand(), 10, "Tesla T4"),
        profile_of(by_hand(size=30, dtype="float32"), 10),
        profile_of(by_hand(scope=SCOPE._replace(is_compiled=True)), 10),
        profile_of([replace(each, shapes=None) for each in by_hand()], 10),
        profile_of(by_hand(keys=16, times_ms=(1, 1.5, 1)), 4, card=None),
        profile_of(by_hand(size=128, times_ms=(16, 5, 16)), 40, card=None),
    ],
    ids=["short", "float64", "bf16 on a T4", "odd heads", "compiled", "no shapes", "cpu", "wide"],
)
def test_sdpa_is_not_advised_where_it_would_not_gain(profile):
    assert not claims(unfused_attention, profile)


def test_the_math_path_on_a_gpu_has_its_own_reasons():
    math = ("aten::_scaled_dot_product_attention_math",)
    operators = [replace(each, within=math) for each in by_hand(dtype="float64")]
    operators[1] = replace(operators[1], shapes=((4, 8, 2048, 2048),))
    (claim,) = claims(unfused_attention, profile_of(operators, 10))
    assert "since it runs in float64." in claim.evidence


def test_transformers_gets_its_setting():
    scope = SCOPE._replace(library_line="transformers.models.bert.modeling_bert:140")
    (claim,) = claims(unfused_attention, profile_of(by_hand(scope=scope), 10))
    assert 'attn_implementation="sdpa"' in claim.fixes[0].text
    assert claim.fixes[0].changes == {SDPA: True}


def test_what_padding_wastes_is_not_sold_again():
    rest = operator("gelu", (8, 8), ms=5, stage=Stage.BACKWARD)
    profile = profile_of([*by_hand(), rest], 10)
    padding = Claim(MODEL_INEFFICIENT, "", "", (), "padding", gain=Gain(8))
    (alone,) = claims(unfused_attention, profile)
    (after,) = claims(unfused_attention, profile, after=[padding])
    assert after.gain.ms == pytest.approx(0.2 * alone.gain.ms)


@needs_the_corpus
def test_timesformer_spends_its_time_in_attention():
    verdict = whyidle.load(CORPUS / "traces/timesformer-healthy-h100/trace.json.gz")["verdict"]
    assert (verdict["kind"], verdict["cause"]) == ("MODEL_INEFFICIENT", "unfused_attention")
    assert "TimesformerSelfAttention" in verdict["evidence"]
    assert 2.6 < verdict["speedup"] < 4
