"""Measure what whyidle costs a job: bare and wrapped runs, alternating. Uses a GPU if it can."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Layers, their width, and steps.
MODELS = {"tiny model": (2, 32, 5000), "wide model": (4, 1024, 200), "1,000 modules": (500, 16, 60)}
WARMUP_STEPS = 10


def train(layers: int, width: int, steps: int) -> None:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parts = (part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh()))
    model = nn.Sequential(*parts).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    rows = torch.randn((WARMUP_STEPS + steps) * 32, width)
    started_s = time.perf_counter()
    for step, batch in enumerate(torch.utils.data.DataLoader(rows, batch_size=32)):
        if step == WARMUP_STEPS:
            steady_s = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch.to(device)).square().mean()
        loss.backward()
        optimizer.step()
    loss.item()
    now_s = time.perf_counter()
    print((now_s - steady_s) / steps * 1e6, now_s - started_s)


def measure(launcher: list[str], model: str) -> tuple[float, float]:
    """Microseconds a step, and seconds outside the loop."""
    started_s = time.perf_counter()
    command = [*launcher, __file__, "--train", model]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    step_us, loop_s = map(float, output.split())
    return step_us, time.perf_counter() - started_s - loop_s


def spread(values: list[float], form: str) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def compare(model: str, pairs: int) -> str:
    bare, wrapped, disk_bytes = [], [], 0
    for pair in range(pairs):
        with tempfile.TemporaryDirectory() as run:
            wrapper = [sys.executable, "-m", "whyidle", "run", "--out", run]
            sides = [(bare, [sys.executable]), (wrapped, wrapper)]
            for results, launcher in sides[:: 1 if pair % 2 else -1]:
                results.append(measure(launcher, model))
            disk_bytes = sum(file.stat().st_size for file in Path(run).glob("recordings/*"))
    both = list(zip(bare, wrapped, strict=True))
    cells = (
        model,
        f"{statistics.median(us for us, _ in bare):,.0f}",
        spread([after[0] - before[0] for before, after in both], "+,.0f"),
        spread([after[1] - before[1] for before, after in both], "+.2f"),
        f"{disk_bytes / (MODELS[model][2] + WARMUP_STEPS):.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9, help="runs of each side (default: 9)")
    parser.add_argument("--train", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        train(*MODELS[options.train])
        return
    print(
        "| Job | Bare step, µs | Added to a step, µs | Added at start and exit, s | Bytes a step |"
    )
    print("|---|---|---|---|---|")
    for model in MODELS:
        print(compare(model, max(options.pairs, 2)), flush=True)


if __name__ == "__main__":
    main()
