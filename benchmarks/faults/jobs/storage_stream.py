"""One worker streams records that are slow to come.

Fix: eight workers.
Expect: INPUT_BOUND storage
"""

import select

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __iter__(self):
        worker, data = get_worker_info(), rows(160)
        for row in data[worker.id :: worker.num_workers]:
            select.select([], [], [], 0.0007)  # blame
            yield row


model, optimizer = on_the_cpu()
for x in DataLoader(Stream(), BATCH, num_workers=8 if FIXED else 1):  # step
    update(optimizer, model(x))
