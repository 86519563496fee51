"""A generator waits on a slow share, with no DataLoader.

Fix: a local copy.
Expect: INPUT_BOUND storage
"""

import threading

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update


def items(count):
    for _ in range(count):
        if not FIXED:
            threading.Event().wait(0.025)  # blame
        yield {"features": torch.randn(BATCH, FEATURES)}


def main():
    model, optimizer = on_the_cpu()
    for item in items(100):  # step
        inputs = item["features"]
        update(optimizer, model(inputs))


main()
