"""A low threshold makes the collector walk a large heap again and again.

Fix: a threshold above what a step allocates.
Expect: RESIDUAL_HEAVY gc
"""

import collections
import gc

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
annotations = [{"boxes": [index]} for index in range(50_000)]
gc.collect()
gc.set_threshold(*((1_000_000, 10, 10) if FIXED else (700, 1, 1)))
recent = collections.deque(maxlen=8)
for x in DataLoader(rows(200), BATCH):  # step
    update(optimizer, model(x))
    recent.append([[] for _ in range(40_000)])
