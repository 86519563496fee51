"""One rank takes quantiles of a gradient, in a hook.

Fix: remove it.
Expect: COMPUTE_STRAGGLER user_code
Rank: 1
"""

from common import BATCH, FIXED, in_parallel, join_ranks, rows, update
from torch.utils.data import DataLoader


def watch(gradient):
    quantiles.append(gradient.flatten().quantile(0.99))  # blame


rank, quantiles = join_ranks(), []
model, optimizer = in_parallel()
for x in DataLoader(rows(80), BATCH):  # step
    output = model(x)
    if rank == 1 and not FIXED:
        output.register_hook(watch)
    update(optimizer, output)
