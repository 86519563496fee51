"""The training jobs of `catalogue.py`. They know nothing of whyidle, and end by themselves."""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from catalogue import JOBS
from PIL import Image
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

NAME, STEPS, PHOTOS = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
IS_SMALL = "--rehearsal" in sys.argv

if not IS_SMALL:
    DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)
elif JOBS[NAME].is_simulated:
    from simulated import DEVICE
else:
    DEVICE = torch.device("cpu")


class Photos(Dataset):
    def __init__(self, crop_pixels: int) -> None:
        self.files, self.crop_pixels = sorted(PHOTOS.glob("*.jpg")), crop_pixels

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.files[index % len(self.files)]).convert("RGB")
        side = int(min(image.size) * random.uniform(0.6, 1))
        left, top = (random.randint(0, length - side) for length in image.size)
        image = image.resize((self.crop_pixels,) * 2, box=(left, top, left + side, top + side))
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return (pixels / 255 - 0.45) / 0.225, index % 1000


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        is_wider = inputs != 4 * width
        self.skip = convolution(inputs, 4 * width, 1, stride) if is_wider else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def resnet50() -> nn.Module:
    """Written out, since torchvision cannot be installed beside every build of torch."""
    layers, inputs = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 1 if block else stride))
            inputs = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    assert sum(weight.numel() for weight in model.parameters()) == 25_557_032
    return model


def classify_photos(workers: int) -> Iterator[None]:
    batch, crop_pixels = (2, 32) if IS_SMALL else (128, 224)
    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    loader = DataLoader(Photos(crop_pixels), batch, num_workers=workers, pin_memory=not IS_SMALL)
    for images, labels in loader:
        images = images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not IS_SMALL):
            loss = nn.functional.cross_entropy(model(images), labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield


def transformer() -> tuple[nn.Module, torch.Tensor]:
    """Return a model of 100 million weights, and its input."""
    layers, width, shape = (2, 32, (2, 8)) if IS_SMALL else (8, 1024, (32, 512))
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True, device=DEVICE)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    return model, torch.randn(*shape, width, device=DEVICE)


def tiny_model() -> tuple[nn.Module, torch.Tensor]:
    pairs = ((nn.Linear(64, 64), nn.Tanh()) for _ in range(4 if IS_SMALL else 24))
    model = nn.Sequential(*itertools.chain(*pairs)).to(DEVICE)
    return model, torch.randn(16, 64).to(DEVICE)


def in_mixed_precision(dtype: torch.dtype) -> Iterator[None]:
    model, x = transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype is torch.float16)
    while True:
        with torch.autocast(DEVICE.type, dtype):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def plain_loop(model: nn.Module, x: torch.Tensor) -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    while True:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        yield


def reading_losses_one_by_one() -> Iterator[None]:
    width, rows = (16, 64) if IS_SMALL else (2048, 1024)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4))).to(DEVICE)
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(rows, width).to(DEVICE)
    while True:
        optimizer.zero_grad()
        losses = model(x).square().mean(dim=1)
        losses.mean().backward()
        optimizer.step()
        total = 0.0
        for loss in losses.detach():
            total += loss.item()
        yield


def with_cuda_graphs() -> Iterator[None]:
    model, x = tiny_model()
    options = {"backend": "aot_eager"} if IS_SMALL else {"mode": "reduce-overhead"}
    return plain_loop(torch.compile(model, **options), x)


class LateOnRankOne(Dataset):
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if distributed.get_rank() == 1:
            time.sleep(0.02)
        return torch.ones(256)


def on_two_ranks() -> Iterator[None]:
    # NCCL refuses two ranks of one host on one card, so each poses as a host of its own.
    os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group("gloo" if IS_SMALL else "nccl")
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256).to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for x in DataLoader(LateOnRankOne(), 4, pin_memory=not IS_SMALL):
        optimizer.zero_grad()
        model(x.to(DEVICE, non_blocking=True)).square().mean().backward()
        optimizer.step()
        yield


LOOPS: dict[str, Callable[[], Iterator[None]]] = {
    "resnet50-0-workers": lambda: classify_photos(workers=0),
    "resnet50-8-workers": lambda: classify_photos(workers=8),
    "transformer-bf16": lambda: in_mixed_precision(torch.bfloat16),
    "launch-bound": lambda: plain_loop(*tiny_model()),
    "item-in-a-loop": reading_losses_one_by_one,
    "fp16-grad-scaler": lambda: in_mixed_precision(torch.float16),
    "cuda-graphs": with_cuda_graphs,
    "two-ranks": on_two_ranks,
}

if __name__ == "__main__":
    for _ in itertools.islice(LOOPS[NAME](), STEPS):
        pass
    if distributed.is_initialized():
        distributed.barrier()
        distributed.destroy_process_group()
