"""Plain DDP, for torchrun or srun. `--slow-rank N` gives one rank a slow disk."""

import argparse
import os
import time

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Shards(Dataset):
    def __init__(self, size, latency_s):
        self.size, self.latency_s = size, latency_s

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.latency_s)
        return torch.randn(32, 128)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--slow-rank", type=int)
    options = parser.parse_args()

    def setting(torchrun_s, slurm_s):
        return int(os.environ.get(torchrun_s) or os.environ[slurm_s])

    rank, ranks = setting("RANK", "SLURM_PROCID"), setting("WORLD_SIZE", "SLURM_NTASKS")
    device, local_rank = torch.device("cpu"), setting("LOCAL_RANK", "SLURM_LOCALID")
    if torch.cuda.device_count() > 1:
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device.index is not None else "gloo", rank=rank, world_size=ranks
    )

    model = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    data = Shards(16 * ranks * options.steps, 0.01 if rank == options.slow_rank else 0)
    for x in DataLoader(data, 16, sampler=DistributedSampler(data)):
        model(x.to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
