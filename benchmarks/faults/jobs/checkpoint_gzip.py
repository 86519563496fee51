"""Weights are pickled and compressed every 20 steps.

Fix: once, at the end.
Expect: RESIDUAL_HEAVY checkpoint
"""

import gzip
import pickle

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def housekeeping(module):
    weights = {name: value.numpy() for name, value in module.state_dict().items()}
    with gzip.open("weights.gz", "wb") as file:
        pickle.dump(weights, file)  # blame


model, optimizer = on_the_cpu()
for step, x in enumerate(DataLoader(rows(160), BATCH)):  # step
    update(optimizer, model(x))
    if step % 20 == 10 and not FIXED:
        housekeeping(model)
