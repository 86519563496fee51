"""Two ranks with the same work."""

from common import BATCH, in_parallel, join_ranks, rows, update
from torch.utils.data import DataLoader

join_ranks()
model, optimizer = in_parallel()
for x in DataLoader(rows(120), BATCH):  # step
    update(optimizer, model(x))
