"""A long batch falls on one rank or the other.

Fix: pack sequences.
Expect: COMPUTE_STRAGGLER rotating
"""

import random

from common import BATCH, FEATURES, FIXED, in_parallel, join_ranks, rows, update
from torch import nn
from torch.utils.data import DataLoader

rank = join_ranks()
layers = nn.Sequential(nn.Linear(FEATURES, 256), nn.Tanh(), nn.Linear(256, FEATURES))
model, optimizer = in_parallel(layers)
unlucky = random.Random(0).choices((0, 1), k=80)
for step, x in enumerate(DataLoader(rows(80), BATCH)):  # step
    length = 200 if FIXED else 350 if unlucky[step] == rank else 50
    update(optimizer, model(x[:, None].expand(-1, length, -1)))
