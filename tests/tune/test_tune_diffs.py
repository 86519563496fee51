"""The diff makes the change that the trial made, and touches nothing else."""

from types import SimpleNamespace

import pytest

from whyidle.tune.diff import edits_for


@pytest.fixture
def patched(project, monkeypatch):
    monkeypatch.chdir(project.path)

    def patch(text, changes, line=1, **facts):
        file = project.path / "train.py"
        file.write_bytes(text.encode())
        where = f"{file}:{line}"
        told = {"line": where, "lines": [[where, "net"]], "device": "cuda", **facts}
        trial = SimpleNamespace(changes=changes, events_named=lambda _: [told])
        diff, by_hand, patch.warnings = edits_for(trial, where)
        if diff:
            (project.path / "the.diff").write_bytes(diff.encode())
            assert project.call("git", "apply", "the.diff").returncode == 0, diff
        compile(file.read_bytes(), "train.py", "exec")
        return by_hand or file.read_bytes().decode()

    return patch


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("DataLoader(d)", "DataLoader(d, num_workers=4)"),
        ("é = DataLoader(é, num_workers=a.n)  # é\n", "é = DataLoader(é, num_workers=4)  # é\n"),
        ("DataLoader(d, 8, 0, None, None, 1)\n", "DataLoader(d, 8, 0, None, None, 4)\n"),
        ("data.DataLoader(d, **o)\n", "data.DataLoader(d, **dict(o, num_workers=4))\n"),
        ("DataLoader((d))\n", "DataLoader((d), num_workers=4)\n"),
        ("DataLoader(\r\n\td,\r\n)\r\n", "DataLoader(\r\n\td,\r\n\tnum_workers=4,\r\n)\r\n"),
        ("\ufeffDataLoader(d)\n", "\ufeffDataLoader(d, num_workers=4)\n"),
        (
            "t.train()\nTrainingArguments('o')\n",
            "t.train()\nTrainingArguments('o', dataloader_num_workers=4)\n",
        ),
        ("make(d)\n", ["Set num_workers=4 on the loader made at train.py:1."]),
    ],
)
def test_a_loaders_option(patched, before, after):
    assert patched(before, {"num_workers": 4}) == after


def test_a_flag_that_the_diff_overrides_is_named(patched):
    patched(
        "DataLoader(d, num_workers=args.n, pin_memory=0)\n", {"num_workers": 4, "pin_memory": 1}
    )
    (warning,) = patched.warnings
    assert "args.n has no effect at train.py:1" in warning


def test_no_workers_takes_their_options_along(patched):
    before = "DataLoader(d, num_workers=2, prefetch_factor=4, persistent_workers=True)\n"
    after = "DataLoader(d, num_workers=0, prefetch_factor=None, persistent_workers=False)\n"
    assert patched(before, {"num_workers": 0}) == after


def test_only_copies_to_the_device_stop_blocking(patched):
    after = patched("x, y, z = x.to(d), y.cuda(), z.to('cpu')\n", {"non_blocking": True})
    assert after == "x, y, z = x.to(d, non_blocking=True), y.cuda(non_blocking=True), z.to('cpu')\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("for x in d:\n    gc.collect()\n    f()\n", "for x in d:\n    f()\n"),
        ("if x:\n    gc.collect()\n", "if x:\n    pass\n"),
        ("f()\nif x: gc.collect()\n", "f()\nif x: pass\n"),
        ("f()\nlog(gc.collect())\n", ["Leave out gc_collect at train.py:2."]),
        ("f()\nlog({1: gc.collect()})\n", ["Leave out gc_collect at train.py:2."]),
        ("f()\nn = gc.collect()\n", ["Leave out gc_collect at train.py:2."]),
    ],
)
def test_a_call_is_left_out(patched, before, after):
    assert patched(before, {"gc_collect": False}, line=2) == after


def test_statements_go_before_the_outermost_loop_with_their_imports(patched):
    loop = "    for e in r:\n        for x in d:\n            net(x)\n"
    after = patched(f"import torch\ndef f():\n{loop}", {"gc_freeze": True, "compile": True}, line=5)
    assert after == f"import torch\nimport gc\ndef f():\n    gc.freeze()\n    net.compile()\n{loop}"


def test_a_model_that_the_loop_makes_is_left_to_the_user(patched):
    text = "for seed in s:\n    net = M()\n    net(x)\n"
    assert patched(text, {"compile": True}, line=3) == ["Run model.compile() before the loop."]


def test_a_trainers_call_stands_for_the_loop_and_nothing_goes_into_its_step(patched, project):
    text = "import gc\ndef training_step(self):\n    self.net(x)\ntrainer.fit(system)\n"
    lines = [[f"{project.path}/train.py:{n}", name] for n, name in ((3, "self.net"), (4, None))]
    after = patched(text, {"gc_freeze": True}, lines=lines)
    assert after == text.replace("trainer.fit", "gc.freeze()\ntrainer.fit")
    assert patched(text, {"compile": True}, lines=lines) == ["Run model.compile() before the loop."]


def test_a_trainers_arguments_lose_their_worker_options_too(patched):
    before = "t.train()\nTrainingArguments(dataloader_prefetch_factor=4)\n"
    assert "(dataloader_prefetch_factor=None, dataloader_num_workers=0)" in patched(
        before, {"num_workers": 0}
    )


@pytest.mark.parametrize(
    ("change", "before", "after"),
    [
        ("use_cache", "m.generate(x, use_cache=False)\n", "m.generate(x, use_cache=True)\n"),
        ("use_cache", "pipe(x)\n", ["Have train.py:1 call generate() with use_cache=True."]),
        ("fused_optimizer", "SGD(p, **o)\n", "SGD(p, **dict(o, fused=True, foreach=None))\n"),
        (
            "fused_optimizer",
            "make(p)\n",
            ["Give fused=True to the optimizer that train.py:1 builds."],
        ),
        (
            "no_checkpointing",
            "t.train()\nTrainingArguments(gradient_checkpointing=True)\n",
            "t.train()\nTrainingArguments(gradient_checkpointing=False)\n",
        ),
        (
            "no_checkpointing",
            "prepare(m)\n",
            ["Leave off the gradient checkpointing that train.py:1 turns on."],
        ),
    ],
)
def test_a_set_up_call_is_edited_or_left_to_the_user(patched, change, before, after):
    assert patched(before, {change: True}) == after
