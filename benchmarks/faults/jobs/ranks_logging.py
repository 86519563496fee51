"""Rank 0 posts its metrics to a slow service.

Fix: from a thread.
Expect: STRAGGLER logging
Rank: 0
"""

import time

from common import BATCH, FIXED, in_parallel, join_ranks, rows, update
from torch.utils.data import DataLoader


def publish(loss):
    print(f"loss {loss:.3f}")
    time.sleep(0 if FIXED else 0.04)  # blame


rank = join_ranks()
model, optimizer = in_parallel()
for x in DataLoader(rows(80), BATCH):  # step
    loss = update(optimizer, model(x))
    if rank == 0:
        publish(loss)
