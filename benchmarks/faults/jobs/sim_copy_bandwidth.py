"""Pinned copies of unused columns fill the link.

Fix: send the rest alone.
Expect: H2D_BOUND bandwidth
"""

import torch
from common import BATCH, FEATURES, FIXED, on_the_device, simulated, update

simulated().stream.copy_s_per_byte = {"pageable": 6e-8, "pinned": 3e-8}
model, optimizer = on_the_device()
table = torch.ones(BATCH, FEATURES if FIXED else 8192).pin_memory()
staging = torch.empty_like(table, device="sim")
for _ in range(50):  # step
    staging.copy_(table, non_blocking=True)  # blame
    update(optimizer, model(staging[:, :FEATURES]))
