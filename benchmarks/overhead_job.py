"""The jobs of overhead.py. Run as a script, one trains in timed bursts when a pipe says so."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

BATCH, SETTLING_STEPS, WAIT_S = 32, 2, 0.019
THREAD_NAME = "the job's"


def layers(count: int, width: int) -> nn.Module:
    pairs = ((nn.Linear(width, width), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*(part for pair in pairs for part in pair))


class Recurrent(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(100):
            x = super().forward(x).tanh()
        return x


def rows(width: int) -> DataLoader:
    data = TensorDataset(torch.randn(64 * 1024, width), torch.randn(64 * 1024, 1))
    return DataLoader(data, BATCH, shuffle=True)


class Augmented(Dataset):
    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        words = sorted(f"{index * word % 977:x}" for word in range(1000))
        image = torch.rand(3, 64, 64).flip(2).mul(0.9).clamp(0.1, 0.8)
        return image.mean((0, 1))[:32], torch.tensor([len(set(words)) / 1000])


class Waiting(nn.Sequential):
    """Stands for a host that waits for its GPU."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(WAIT_S)
        return super().forward(x)


JOBS = {
    "tiny model": lambda: (layers(2, 32), rows(32)),
    "20 ms of computing": lambda: (Recurrent(256, 256), rows(256)),
    "20 ms of waiting": lambda: (Waiting(layers(2, 32)), rows(32)),
    "loader, no workers": lambda: (layers(2, 32), DataLoader(Augmented(), BATCH)),
    "loader, one worker": lambda: (layers(2, 32), DataLoader(Augmented(), BATCH, num_workers=1)),
    "1,000 submodules": lambda: (layers(500, 16), rows(16)),
}


def steps(name: str):
    """Sets the job up, and returns an iterator over its steps' losses."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Or a deep model's speed would drift as it learns.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, loader = JOBS[name]()
    optimizer, around = torch.optim.SGD(model.to(device).parameters(), 1e-3), contextlib.nullcontext
    if os.environ.get("WITH_TRACEML"):
        import traceml_ai as traceml

        traceml.init()
        around = traceml.trace_step

    def train():
        while True:
            for x, y in loader:
                with around(model):
                    optimizer.zero_grad()
                    loss = (model(x.to(device)) - y.to(device)).square().mean()
                    loss.backward()
                    optimizer.step()
                yield loss

    return train()


def name_this_thread(*_: object) -> None:
    sys.setprofile(None)
    Path("/proc/thread-self/comm").write_text(THREAD_NAME)


def in_bursts(name: str) -> None:
    threading.setprofile(name_this_thread)  # So that none is taken for a tool's.
    losses = steps(name)
    with open("go") as go, open("done", "w", buffering=1) as done:
        print(0, file=done)
        while burst_s := float(go.readline() or 0):
            for _ in range(SETTLING_STEPS):
                next(losses).item()
            count, began_s = 0, time.perf_counter()
            while time.perf_counter() - began_s < burst_s:
                count, loss = count + 1, next(losses)
            loss.item()
            print((time.perf_counter() - began_s) / count * 1e6, file=done)


if __name__ == "__main__":
    if sys.argv[1] == "short":
        for _ in zip(range(50), steps("tiny model"), strict=False):
            pass
    else:
        in_bursts(sys.argv[1])
