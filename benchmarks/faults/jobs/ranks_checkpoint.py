"""Rank 0 saves often, behind a barrier.

Fix: save rarely.
Expect: STRAGGLER checkpoint
Rank: 0
"""

import gzip

import torch
from common import BATCH, FIXED, in_parallel, join_ranks, rows, update
from torch import distributed as dist
from torch.utils.data import DataLoader

rank = join_ranks()
model, optimizer = in_parallel()
state = torch.randn(2_000_000)
for step, x in enumerate(DataLoader(rows(100), BATCH), 1):  # step
    update(optimizer, model(x))
    if step % (1000 if FIXED else 10) == 5 and step > 5:
        if rank == 0:
            with gzip.open("state.pt.gz", "wb", 1) as file:  # blame
                torch.save(state, file)  # blame
        dist.barrier()
