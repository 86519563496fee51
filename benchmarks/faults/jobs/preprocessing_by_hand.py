"""Each batch converts the whole corpus, with no DataLoader.

Fix: slice first.
Expect: INPUT_BOUND preprocessing
"""

import random

import numpy as np
import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update

corpus = list(range(500_000))


def draw():
    start = random.randrange(1000)
    window = slice(start, start + BATCH * FEATURES)
    tokens = np.array(corpus[window]) if FIXED else np.array(corpus)[window]  # blame
    return torch.from_numpy(tokens).view(BATCH, FEATURES) / 1000


model, optimizer = on_the_cpu()
upcoming = draw()
for _ in range(120):  # step
    output = model(upcoming)
    upcoming = draw()
    update(optimizer, output)
