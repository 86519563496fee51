"""Makes stand-ins for the programs' data sets, of the same format and shape, with no download."""

import struct
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image

CORA_FEATURES = 1433
CORA_CLASSES = 7


def english() -> str:
    """Return about half a megabyte of prose: Python's own reference manual."""
    return "\n".join(topics.values()).encode("ascii", "ignore").decode()


def write_text(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(english())


def write_mnist(root: Path) -> None:
    random = np.random.default_rng(0)
    raw = root / "MNIST/raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 60_000), ("t10k", 10_000)):
        pixels = random.integers(0, 256, (count, 28, 28), np.uint8)
        pixels[random.random(pixels.shape) < 0.8] = 0
        labels = random.integers(0, 10, count, np.uint8)
        images_header = struct.pack(">4i", 2051, count, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images_header + pixels.tobytes())
        labels_header = struct.pack(">2i", 2049, count)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels_header + labels.tobytes())


def write_photos(root: Path, count: int) -> None:
    """Write an ImageNet-like folder: JPEGs of 500 by 375 pixels, and about 100 KB."""
    random = np.random.default_rng(0)
    distinct = 32
    for index in range(count):
        path = root / f"class{index % 8}/{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= distinct:
            path.hardlink_to(root / f"class{index % 8}/{index % distinct}.jpg")
            continue
        pixels = random.integers(0, 256, (150, 200, 3), np.uint8)
        Image.fromarray(pixels).resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=85)


def write_cora_features(folder: Path) -> None:
    """Give each paper in the citation graph a random bag of words and a class."""
    random = np.random.default_rng(0)
    papers = np.unique(np.loadtxt(folder / "cora.cites", dtype=int))
    words = random.random((len(papers), CORA_FEATURES)) < 0.013
    classes = random.integers(0, CORA_CLASSES, len(papers))
    np.savetxt(folder / "cora.content", np.column_stack([papers, words, classes]), "%d", "\t")
