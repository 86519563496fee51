"""The jobs of `catalogue.py` whose kernels take a set time, so that their verdicts are certain."""

import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

NAME, STEPS = sys.argv[1], int(sys.argv[2])
IS_SIMULATED = "--rehearsal" in sys.argv
KIND = "sim" if IS_SIMULATED else "cuda"
CYCLES_PER_MS = 1_800_000  # On an H100.
FORWARD_MS, BACKWARD_MS, HOST_MS = 20, 40, 40

if IS_SIMULATED:
    import simulated
    from support import simulator


def keep_busy(card: int, time_ms: float) -> None:
    if IS_SIMULATED:
        simulator.streams[card].launch(time_ms / 1000)
    else:
        with torch.cuda.device(card):
            torch.cuda._sleep(int(time_ms * CYCLES_PER_MS))


def model_on(card: int) -> nn.Linear:
    model = nn.Linear(8, 8).to(f"{KIND}:{card}")
    model.register_forward_hook(lambda *_: keep_busy(card, FORWARD_MS))
    model.weight.register_hook(lambda _: keep_busy(card, BACKWARD_MS))
    return model


def train(model: nn.Module, batch: Callable[[], torch.Tensor] | None = None) -> Iterator[None]:
    optimizer, x = torch.optim.SGD(model.parameters(), 0), torch.ones(4, 8).to(KIND)
    while True:
        model(batch() if batch else x).sum().backward()
        optimizer.step()
        yield


def with_a_hook(wait: Callable[[torch.Tensor], object], host_ms: float) -> Iterator[None]:
    def hook(gradient: torch.Tensor) -> None:
        wait(gradient)
        time.sleep(host_ms / 1000)

    model = model_on(0)
    model.weight.register_hook(hook)
    return train(model)


def with_a_scaler() -> Iterator[None]:
    model, x = model_on(0), torch.ones(4, 8).to(KIND)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    scaler = torch.amp.GradScaler("cpu" if IS_SIMULATED else KIND)
    scaler._scale = torch.full((), 2.0).to(KIND)
    scaler._growth_tracker = torch.zeros((), dtype=torch.int32).to(KIND)
    while True:
        time.sleep(HOST_MS / 1000)
        (model(x).sum() * scaler._scale).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def with_an_optimizer_on_the_cpu() -> Iterator[None]:
    model, x = model_on(0), torch.ones(4, 8).to(KIND)
    copy = nn.Parameter(torch.zeros(1 << 24))
    copy.grad = torch.ones_like(copy)
    optimizer = torch.optim.Adam([copy])
    torch.set_num_threads(1)
    while True:
        model(x).sum().backward()
        copy.grad[:64] = model.weight.grad.cpu().flatten()
        optimizer.step()
        yield


def with_an_encoder_on_another_card() -> Iterator[None]:
    if IS_SIMULATED:
        simulated.trace(simulator.add_card())
    encoder, x = nn.Linear(8, 8).to(KIND).requires_grad_(False), torch.ones(4, 8).to(KIND)
    model = model_on(1)
    model.bias.register_hook(lambda gradient: gradient.sum().item() and None)  # It bounds the lead.
    return train(model, lambda: encoder(x).to(f"{KIND}:1"))


def with_a_pluggable_allocator() -> Iterator[None]:
    if IS_SIMULATED:
        simulator.plug_in_an_allocator()
    else:
        mapped = Path("/proc/self/maps").read_text().split()
        runtime = next(path for path in mapped if "libcudart" in path)
        with tempfile.TemporaryDirectory() as folder:
            library, source = f"{folder}/allocator.so", Path(__file__).with_name("allocator.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, runtime], check=True)
            allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
        torch.cuda.memory.change_current_allocator(allocator)
    return with_a_hook(read_a_value, 0)


def read_a_value(gradient: torch.Tensor) -> float:
    return gradient.sum().item()


LOOPS: dict[str, Callable[[], Iterator[None]]] = {
    "item-in-a-hook": lambda: with_a_hook(read_a_value, 0),
    "synchronize-in-a-hook": lambda: with_a_hook(lambda _: getattr(torch, KIND).synchronize(), 0),
    "logging-in-a-hook": lambda: with_a_hook(read_a_value, HOST_MS),
    "grad-scaler-sync": with_a_scaler,
    "optimizer-on-the-cpu": with_an_optimizer_on_the_cpu,
    "encoder-on-another-card": with_an_encoder_on_another_card,
    "pluggable-allocator": with_a_pluggable_allocator,
}

if __name__ == "__main__":
    for _ in itertools.islice(LOOPS[NAME](), STEPS):
        pass
