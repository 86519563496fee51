"""Every step's activations are kept.

Fix: keep none.
Expect: MEMORY_CREEP host
"""

import collections

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
kept = collections.deque(maxlen=1 if FIXED else None)
for x in DataLoader(rows(300), BATCH):  # step
    output = model(x)
    update(optimizer, output)
    kept.append(output.detach().repeat(100, 1))
