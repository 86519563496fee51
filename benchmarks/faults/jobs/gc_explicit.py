"""The loop collects garbage every four steps.

Fix: do not.
Expect: RESIDUAL_HEAVY gc
"""

from gc import collect as tidy

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader

model, optimizer = on_the_cpu()
for step, x in enumerate(DataLoader(rows(120), BATCH)):  # step
    update(optimizer, model(x))
    if step % 4 == 0 and not FIXED:
        tidy()  # blame
