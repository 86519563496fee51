"""Accumulation under no_sync()."""

from common import BATCH, in_parallel, join_ranks, rows, update
from torch.utils.data import DataLoader

join_ranks()
model, optimizer = in_parallel()
for x in DataLoader(rows(120), BATCH):  # step
    *first, last = x.chunk(4)
    for piece in first:
        with model.no_sync():
            model(piece).square().mean().backward()
    update(optimizer, model(last))
