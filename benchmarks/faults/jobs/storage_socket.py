"""Each sample comes from a store with 1 ms of latency.

Fix: a local copy.
Expect: INPUT_BOUND storage
"""

import socket
import subprocess
import sys

import torch
from common import BATCH, FIXED, on_the_cpu, update
from torch.utils.data import DataLoader, Dataset

STORE = """
import socket, sys, time
with socket.socket(fileno=int(sys.argv[1])) as link:
    while link.recv(1):
        time.sleep(0.001)
        link.sendall(bytes(64))
"""


class Remote(Dataset):
    def __init__(self):
        self.link, theirs = socket.socketpair()
        command = [sys.executable, "-c", STORE, str(theirs.fileno())]
        self.store = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def __len__(self):
        return 80 * BATCH

    def __getitem__(self, index):
        record = bytes(64)
        if not FIXED:
            self.link.sendall(b"?")  # blame
            record = self.link.recv(64)  # blame
        return torch.frombuffer(bytearray(record), dtype=torch.uint8).float()


model, optimizer = on_the_cpu()
for x in DataLoader(Remote(), BATCH):  # step
    update(optimizer, model(x))
