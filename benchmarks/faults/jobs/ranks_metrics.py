"""Each of many metrics is reduced on its own.

Fix: stack them.
Expect: COMMUNICATION_BOUND volume
"""

import torch
from common import BATCH, FIXED, in_parallel, join_ranks, rows, update
from torch import distributed as dist
from torch.utils.data import DataLoader

join_ranks()
model, optimizer = in_parallel()
for x in DataLoader(rows(80), BATCH):  # step
    update(optimizer, model(x))
    metrics = torch.rand(64)
    for metric in [metrics] if FIXED else metrics:
        dist.all_reduce(metric)  # blame
