"""The public programs: where each comes from, how it is started, and how long it is timed."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import stand_in_data


@dataclass(frozen=True)
class Repository:
    """A repository on GitHub at one commit, and the files that are needed beside its Python."""

    name: str
    commit: str
    data_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    """One script. It is timed between two `steps`, a whole number of its periods apart."""

    name: str
    field: str
    repository: Repository
    command: str
    steps: tuple[int, int]
    folder: str = "."
    prepare: Callable[[Path], None] | None = None  # Given the folder in which it runs.
    counts: str = "backward_passes"  # What the stopwatch takes for a step.
    stopwatch_steps: tuple[int, int] | None = None  # Where those are not whyidle's steps.
    is_held_out: bool = False  # First run when the rules for its findings were finished.


EXAMPLES = Repository(
    "pytorch/examples",
    "77f55b912142e11fcfdf5b530231fb9c52f181e8",
    (
        "word_language_model/data/wikitext-2/valid.txt",
        "word_language_model/data/wikitext-2/test.txt",
    ),
)
CLEANRL = Repository("vwxyzjn/cleanrl", "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb")
NANOGPT = Repository("karpathy/nanoGPT", "3adf61e154c3fe3fca428ad6bc3818b27a3b8291")
MINGPT = Repository("karpathy/minGPT", "37baab71b9abea1b76ab957409a1cc2fbfba8a26")
MAKEMORE = Repository(
    "karpathy/makemore", "988aa59e4d8fefa526d06f3b453ad116258398d4", ("names.txt",)
)
TINY_DIFFUSION = Repository(
    "tanelp/tiny-diffusion",
    "726b6bbbf2c9e3d23dff9eaea2fda10d0af6a78c",
    ("static/DatasaurusDozen.tsv",),
)
MINDIFFUSION = Repository("cloneofsimo/minDiffusion", "00a3c8066d25a34d3d472ef6c87c7b6b238ea444")
PYGAT = Repository(
    "Diego999/pyGAT", "3664f2dc90cbf971564c0bf186dc794f12446d0c", ("data/cora/cora.cites",)
)
PYG = Repository(
    "pyg-team/pytorch_geometric", "5c6461b2305ad068a6d61165b3c55852a11aaa41", ("*.jinja",)
)
TIMM = Repository("huggingface/pytorch-image-models", "aa4b5850c1543fa488abf260f18390eda46cf85d")

# From nanoGPT's README, for a machine with no GPU.
NANOGPT_ON_A_CPU = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)


def _python(folder: Path, command: str) -> None:
    subprocess.run([sys.executable, *command.split()], cwd=folder, check=True, capture_output=True)


def _mnist_above(folder: Path) -> None:
    stand_in_data.write_mnist(folder.parent / "data")


def _vae(folder: Path) -> None:
    _mnist_above(folder)
    (folder / "results").mkdir()


def _photos(folder: Path) -> None:
    stand_in_data.write_photos(folder / "photos/train", 4096)
    stand_in_data.write_photos(folder / "photos/val", 4096)


def _wikitext(folder: Path) -> None:
    shutil.copy(folder / "data/wikitext-2/valid.txt", folder / "data/wikitext-2/train.txt")


def _characters(folder: Path) -> None:
    stand_in_data.write_text(folder / "data/shakespeare_char/input.txt")
    _python(folder, "data/shakespeare_char/prepare.py")


def _nanogpt_checkpoint(folder: Path) -> None:
    _characters(folder)
    _python(
        folder, f"{NANOGPT_ON_A_CPU} --max_iters=2 --eval_interval=2 --always_save_checkpoint=True"
    )


def _mindiffusion_on_the_cpu(folder: Path) -> None:
    """Its own entry point names a GPU, so a second script calls the same function."""
    stand_in_data.write_mnist(folder / "data")
    (folder / "on_cpu.py").write_text(
        "import superminddpm\nsuperminddpm.train_mnist(device='cpu')\n"
    )


PROGRAMS = (
    Program("mnist", "vision", EXAMPLES, "main.py", (10, 160), "mnist", _mnist_above),
    Program("vae", "vision", EXAMPLES, "main.py", (10, 479), "vae", _vae),
    Program(
        "imagenet",
        "vision",
        EXAMPLES,
        "main.py -a shufflenet_v2_x0_5 -b 32 --no-accel photos",
        (8, 32),
        "imagenet",
        _photos,
    ),
    Program("nanogpt", "language", NANOGPT, NANOGPT_ON_A_CPU, (5, 255), prepare=_characters),
    Program(
        "word_language_model",
        "language",
        EXAMPLES,
        "main.py",
        (5, 45),
        "word_language_model",
        _wikitext,
    ),
    Program("tiny_diffusion", "diffusion", TINY_DIFFUSION, "ddpm.py", (10, 2010)),
    Program(
        "pygat",
        "graphs",
        PYGAT,
        "train.py --sparse",
        (3, 23),
        prepare=lambda folder: stand_in_data.write_cora_features(folder / "data/cora"),
    ),
    Program("ppo", "RL", CLEANRL, "cleanrl/ppo.py", (32, 672)),
    Program("dqn", "RL", CLEANRL, "cleanrl/dqn.py --total-timesteps 100000", (1000, 4000)),
    Program(
        "nanogpt_sample",
        "inference",
        NANOGPT,
        "sample.py --out_dir=out-shakespeare-char --device=cpu",
        (100, 2100),
        prepare=_nanogpt_checkpoint,
        counts="model_calls",
    ),
    Program("makemore", "language", MAKEMORE, "makemore.py", (10, 1010)),
    Program(
        "mingpt_adder",
        "language",
        MINGPT,
        "projects/adder/adder.py",
        (10, 1010),
        stopwatch_steps=(10, 2010),
    ),
    Program(
        "mindiffusion",
        "diffusion",
        MINDIFFUSION,
        "on_cpu.py",
        (2, 7),
        prepare=_mindiffusion_on_the_cpu,
        is_held_out=True,
    ),
    Program(
        "pyg_ba_shapes",
        "graphs",
        PYG,
        "examples/explain/gnn_explainer_ba_shapes.py",
        (10, 1610),
    ),
    Program(
        "actor_critic",
        "RL",
        EXAMPLES,
        "actor_critic.py",
        (10, 300),
        "reinforcement_learning",
        counts="transitions",  # Its updates differ in length.
        stopwatch_steps=(500, 13_500),
        is_held_out=True,
    ),
    Program(
        "timm_validate",
        "inference",
        TIMM,
        "validate.py --data-dir photos --model mobilenetv3_small_050 --device cpu -b 64",
        (8, 48),
        prepare=_photos,
        counts="model_calls",
        is_held_out=True,
    ),
)
