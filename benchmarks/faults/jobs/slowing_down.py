"""The mean of all past scores is worked out anew at each step.

Fix: keep the last.
Expect: SLOWING_DOWN
"""

import statistics

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
history = []
for x in DataLoader(rows(150), BATCH):  # step
    output = model(x)
    update(optimizer, output)
    history = ([] if FIXED else history) + output[:8].flatten().tolist()
    spread = statistics.pstdev(history)  # blame
