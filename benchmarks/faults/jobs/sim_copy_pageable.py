"""Large float batches come from pageable memory.

Fix: pinned uint8.
Expect: H2D_BOUND pageable
"""

import torch
from common import BATCH, FEATURES, FIXED, on_the_device, simulated, update

simulated().stream.copy_s_per_byte = {"pageable": 3e-8, "pinned": 1.2e-8}
model, optimizer = on_the_device()
frames = torch.ones(BATCH, 8192)
frames = frames.to(torch.uint8).pin_memory() if FIXED else frames
for _ in range(50):  # step
    x = frames.to("sim", non_blocking=FIXED)  # blame
    update(optimizer, model(x[:, :FEATURES].float()))
