"""The places where the probe attaches to PyTorch, one file each."""

from __future__ import annotations

from whyidle.probe import exits
from whyidle.probe.guard import Guard


def install() -> None:
    exits.install()
    if Guard("this version of PyTorch").run(_prepare):
        _install_each()


def _prepare() -> bool:
    from whyidle.probe.hooks import timing

    timing.prepare()
    return True


def _install_each() -> None:
    from whyidle.probe.hooks import backward, compiled, forward, graphs, loader, optimizer

    for name, module in (
        ("input wait", loader),
        ("forward", forward),
        ("backward", backward),
        ("optimizer", optimizer),
        ("compiled code", compiled),
        ("CUDA graphs", graphs),
    ):
        Guard(name).run(module.install)
