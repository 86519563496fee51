"""Gradients are reduced for every micro-batch.

Fix: no_sync().
Expect: COMMUNICATION_BOUND missing_no_sync
"""

import contextlib

from common import BATCH, FEATURES, FIXED, in_parallel, join_ranks, rows, update
from torch import nn
from torch.utils.data import DataLoader

join_ranks()
model, optimizer = in_parallel(
    nn.Sequential(nn.Linear(FEATURES, 32768), nn.Linear(32768, FEATURES))
)
for x in DataLoader(rows(40), BATCH):  # step
    *first, last = x.chunk(4)
    for piece in first:
        with model.no_sync() if FIXED else contextlib.nullcontext():
            model(piece).square().mean().backward()  # blame
    update(optimizer, model(last))
