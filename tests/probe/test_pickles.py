"""Whatever a bare job can pickle, a wrapped one can, and no pickle refers to whyidle."""

import sys

import pytest
from support.jobs import PRELUDE

SAVE = """
    import pickle, cloudpickle, dill, whyidle
    class SignSGD(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.1 * weight.grad.sign()

    def train(optimizer):
        for x in batches(10):
            model(x).sum().backward()
            optimizer.step()

    optimizer = SignSGD(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    train(optimizer)
    things = [optimizer, schedule, sgd().step, SignSGD.step, model.__call__, os._exit]
    things += [torch.compile(model, backend="eager"), whyidle.span("x"), whyidle.load("run")]
    for thing in things:
        assert b"whyidle." not in cloudpickle.dumps(thing).replace(b"whyidle.step()", b""), thing
    assert b"whyidle" not in dill.dumps([os._exit, model.__call__, model])
    torch.save(optimizer, "checkpoint.pt", pickle_module=cloudpickle)
    assert b"whyidle" not in open("checkpoint.pt", "rb").read().replace(os.getcwdb(), b"")
    pickle.loads(cloudpickle.dumps(optimizer))  # This replaces the class's methods.
    train(optimizer)
"""
LOAD = """
import sys, torch
sys.modules["whyidle"] = None
optimizer = torch.load("checkpoint.pt", weights_only=False)
(weight, *others) = optimizer.param_groups[0]["params"]
for each in (weight, *others):
    each.grad = torch.ones_like(each)
before = weight.clone()
optimizer.step()
assert torch.allclose(weight, before - 0.1)
"""


def test_a_home_made_optimizer_is_saved_by_value_and_loads_without_whyidle(project):
    pytest.importorskip("dill")
    summary = project.train(SAVE)
    assert summary["steps"]["count"] == 20 and summary["steps"]["phases_ms"]["optimizer"]
    result = project.call(sys.executable, "-c", LOAD)
    assert result.returncode == 0, result.stderr


def test_every_function_that_the_probe_puts_into_torch_pickles_by_name(project):
    project.write(
        PRELUDE,
        """
        import types, cloudpickle
        from support import simulator
        from torch import distributed
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        nn.parallel.DistributedDataParallel(model)(torch.ones(1, 8)).sum().backward()
        sgd().step()
        nn.Linear(8, 8).to("sim")(torch.ones(1, 8).to("sim"))

        modules = [its for name, its in sys.modules.items() if not name.startswith("whyidle")]
        found = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
        found += [v for kind in found if issubclass(type(kind), type) for v in vars(kind).values()]
        found = [value.__func__ if type(value) is staticmethod else value for value in found]
        functions = {value for value in found if type(value) is types.FunctionType}
        ours = [each for each in functions if "/whyidle/probe/" in each.__code__.co_filename]
        assert len(ours) > 20
        for thing in [*ours, torch.ones(1).to]:
            assert b"whyidle" not in cloudpickle.dumps(thing), thing
        """,
    )
    project.record("train.py")
