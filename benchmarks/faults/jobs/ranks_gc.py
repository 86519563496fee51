"""One rank collects garbage every few steps.

Fix: do not.
Expect: STRAGGLER gc
Rank: 1
"""

import gc

from common import BATCH, FIXED, in_parallel, join_ranks, rows, update
from torch.utils.data import DataLoader

rank = join_ranks()
model, optimizer = in_parallel()
for step, x in enumerate(DataLoader(rows(80), BATCH)):  # step
    update(optimizer, model(x))
    if rank == 1 and step % 4 == 0 and not FIXED:
        gc.collect()  # blame
