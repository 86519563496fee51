"""Workers connect afresh in each short epoch.

Fix: persistent workers.
Expect: INPUT_BOUND worker_startup
"""

import time

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


def connect(worker_id):
    time.sleep(0.3)


model, optimizer = on_the_cpu()
options = {"num_workers": 1, "worker_init_fn": connect, "persistent_workers": FIXED}
loader = DataLoader(rows(20), BATCH, **options)  # blame
for _ in range(8):
    for x in loader:  # step
        update(optimizer, model(x))
