"""Anomaly detection was left on.

Fix: turn it off.
Expect: DEBUG_MODE anomaly_detection
"""

import torch
from common import BATCH, FEATURES, FIXED, rows, update
from torch import nn
from torch.utils.data import DataLoader

torch.autograd.set_detect_anomaly(not FIXED)  # blame
model = nn.Sequential(*(nn.Linear(FEATURES, FEATURES) for _ in range(60)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x in DataLoader(rows(150), BATCH):  # step
    update(optimizer, model(x))
