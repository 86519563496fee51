"""A new batch size every few steps compiles again.

Fix: dynamic shapes.
Expect: RECOMPILING
"""

import torch
from common import BATCH, FEATURES, FIXED, on_the_cpu, update

body, optimizer = on_the_cpu()
model = torch.compile(body, backend="aot_eager", dynamic=FIXED)
for step in range(105):  # step
    x = torch.randn(BATCH + 1 + step // 15, FEATURES)
    update(optimizer, model(x))  # blame
