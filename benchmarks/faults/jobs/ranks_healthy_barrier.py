"""BatchNorm's buffers, a reduced loss and a barrier, all of them cheap."""

from common import BATCH, FEATURES, Mixer, in_parallel, join_ranks, rows, update
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader

join_ranks()
model, optimizer = in_parallel(nn.Sequential(nn.BatchNorm1d(FEATURES), Mixer()))
for x in DataLoader(rows(240), 3 * BATCH):  # step
    dist.all_reduce(update(optimizer, model(x)))
    dist.barrier()
