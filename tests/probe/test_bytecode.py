"""What the probe reads from a function's bytecode: its loops, and where a value began."""

import dis
import textwrap

import pytest

from whyidle.probe.stacks.expressions import Expressions
from whyidle.probe.stacks.loops import Loops

INDEPENDENT = [
    "out.append(f(x[i]).relu())",
    "total += (x[i] - y[i]).pow(2).sum()",
    "total = total + w * f(x[i]) - 1",
    "self.total = self.total + f(x[i])",
    "h = f(x[i]); h = g(h); out[i] = h",
    "out[i, :] = f(x[i], k=2)",
    "out[i:i + 1] = f(x[i])",
    "for j in range(i):\n    d[i][j] += f(x[i], x[j])",
    "if x[i]:\n    h = f(i)\nelse:\n    h = g(i)\nout.append(h)",
    "if x[i] > 0:\n    continue\nh = f(i)\ntotal += h\ncount += 1",
    "out = torch.cat([out, f(x[i])], dim=0)",
    "if total is None:\n    total = f(i)\nelse:\n    total = total + f(i)",
    "h = f(x[i]); h.relu_(); out.append(h)",
    "w = self.w[i]; out.append(x @ w)",
    "out[i].copy_(f(x[i]))",
]
DEPENDENT = [
    "h = f(x[i], h)",
    "h, c = f(x[i], (h, c)); out.append(h)",
    "h = h + f[i](h)",
    "h = h * w + x[i]",
    "h = w * h + x[i]",
    "h = torch.tanh(h + x[i])",
    "h += x[i]; out.append(h)",
    "self.h = f(x[i], self.h)",
    "out[i] = f(out[i - 1])",
    "out[i] = out[i - 1]",
    "out.append(f(out[-1], i))",
    "out = torch.cat([out, f(out, i)])",
    "if i == 0:\n    h = x[0]\nelse:\n    h = f(h)\nout.append(h)",
    "h.mul_(w).add_(x[i])",
    "with g():\n    y = f(h, i)\nh = y.argmax()",
    "for j in range(2):\n    h[j] = f(x[i], h[j])",
    "state.h = f(x[i], state.h)",
]


def function(body):
    names = "self, x, y, w, d, h, c, out, total, count, state"
    return compile(f"def run({names}):\n{textwrap.indent(body, ' ')}", "", "exec").co_consts[0]


def loop_of(body, header="for i in range(len(x)):"):
    source = f"{header}\n{textwrap.indent(body, ' ')}"
    described = []
    for code in (function(source), compile(source, "", "exec")):
        start = next(each for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
        (loop,) = Loops(code, Expressions(code)).around(start.offset)
        described.append(loop)
    assert described[0]["is_dependent"] == described[1]["is_dependent"], body
    assert described[0]["calls_its_item"] == described[1]["calls_its_item"], body
    return described[0]


def test_a_total_is_no_recurrence():
    assert [body for body in INDEPENDENT if loop_of(body)["is_dependent"]] == []
    assert [body for body in DEPENDENT if not loop_of(body)["is_dependent"]] == []


def test_a_loop_has_its_lines_and_names():
    loop = loop_of("y = b.sum()\nout.append(y)", "for a, (b, _) in zip(x, self.parameters()):")
    assert (loop["line"], loop["first_line"], loop["last_line"]) == (2, 2, 4)
    assert (loop["over"], loop["items"]) == (["zip", "x", "self", "parameters"], ["b"])


def test_a_loop_over_modules_calls_its_item():
    for body in ("out.append(i(x))", "y = self.heads[i](x, k=1)", "y = heads[i](x)"):
        assert loop_of(body)["calls_its_item"], body
    for body in ("out.append(i)", "y = f(i)", "y = self.f(x[i])", "y = i.sum()", "y = w(x[i], 1)"):
        assert not loop_of(body)["calls_its_item"], body


@pytest.mark.parametrize(
    ("body", "origin"),
    [
        ("return np.sin(x)", "np"),
        ("return np.linalg.norm(x, axis=1)", "np"),
        ("a = np.ones(3); a = 2 * a; return a @ w", "np"),
        ("a = x.detach().numpy(); return a @ w", "numpy"),
        ("return x @ y / np.sqrt(d)", "x"),
        ("a = torch.from_numpy(np.ones(3)); return a @ w", "torch"),
        ("return self.f(x.numpy())", "self"),
    ],
)
def test_the_origin_of_a_value(body, origin):
    code = function(body)
    last = list(dis.get_instructions(code))[-2]
    assert Expressions(code).origin_at(last.offset) == origin
