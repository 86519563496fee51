"""Histograms of all weights are written at each step.

Fix: only the loss.
Expect: RESIDUAL_HEAVY logging
"""

import json

import numpy as np
from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def after_step(file, loss):
    record = {"loss": float(loss)}
    for name, weight in () if FIXED else model.named_parameters():
        record[name] = np.histogram(weight.detach().numpy(), 30)[0].tolist()  # blame
    print(json.dumps(record), file=file)


model, optimizer = on_the_cpu()
with open("metrics.jsonl", "w") as metrics:
    for x in DataLoader(rows(120), BATCH):  # step
        after_step(metrics, update(optimizer, model(x)))
