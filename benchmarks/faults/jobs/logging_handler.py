"""A log handler waits for a slow service.

Fix: a queue in front of it.
Expect: RESIDUAL_HEAVY logging
"""

import logging.handlers
import queue
import time

from common import BATCH, FIXED, on_the_cpu, rows, update
from torch.utils.data import DataLoader


class Service(logging.Handler):
    def emit(self, record):
        time.sleep(0.015)  # blame


records = queue.Queue()
logging.handlers.QueueListener(records, Service()).start()
journal = logging.getLogger("training")
journal.addHandler(logging.handlers.QueueHandler(records) if FIXED else Service())
model, optimizer = on_the_cpu()
for x in DataLoader(rows(150), BATCH):  # step
    loss = update(optimizer, model(x))
    journal.warning("loss %.3f", loss)
