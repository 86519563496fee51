"""The job that `whyidle demo` runs: an ordinary training script that knows nothing of whyidle."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS = 60
BATCH = 16
DECODE_DELAYS_S = {"fast": 0.0, "slow": 0.005}
FEATURES = 64


class Sequences(Dataset[torch.Tensor]):
    """Random sequences, each of which takes `delay_s` of CPU time to load."""

    def __init__(self, delay_s: float) -> None:
        self.delay_s = delay_s
        self.rows = torch.randn(STEPS * BATCH, 16, FEATURES)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        # Spin, as decoding would. A core that has slept also runs the model slower for a while.
        done_s = time.perf_counter() + self.delay_s
        while time.perf_counter() < done_s:
            pass
        return self.rows[index]


def train(delay_s: float) -> None:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        device = torch.device("cuda")
        width = 8192  # Wide enough that each kernel outlasts its launch.
    else:
        device = torch.device("cpu")
        width = 1024  # Quick on any CPU.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with device:
        model = nn.Sequential(
            nn.Linear(FEATURES, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, FEATURES),
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for batch in DataLoader(Sequences(delay_s), batch_size=BATCH, pin_memory=on_gpu):
        clean = batch.to(device, non_blocking=True)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(clean + torch.randn_like(clean)), clean)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    print(f"trained on {device.type}, final loss {loss.item():.3f}", file=sys.stderr)


if __name__ == "__main__":
    train(DECODE_DELAYS_S[sys.argv[1]])
