"""Each batch carries a large array that is pickled.

Fix: leave it out.
Expect: INPUT_BOUND handoff
"""

import numpy as np
import torch
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

extra = np.zeros(1 if FIXED else 24 << 20, dtype=np.uint8)


def with_raw_data(samples):
    return torch.stack(samples), extra


model, optimizer = on_the_cpu()
loader = DataLoader(rows(80), BATCH, num_workers=1, collate_fn=with_raw_data)  # blame
for x, _ in loader:  # step
    update(optimizer, model(x))
