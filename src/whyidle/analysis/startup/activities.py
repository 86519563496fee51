"""Tells from a stack what a job that is starting up is busy with."""

from __future__ import annotations

import re
from enum import Enum, auto
from itertools import pairwise

from whyidle.analysis.stacks.classify import is_in
from whyidle.analysis.stacks.hotspots import beneath_the_user, users_frames
from whyidle.journal import marks
from whyidle.model.stack import Frame, Stack


class Activity(Enum):
    """The parts of start-up that call for different advice."""

    IMPORTING_TORCH = auto()
    LIBRARY_IMPORTS = auto()
    OWN_IMPORTS = auto()  # The top level of one of the user's modules.
    PREPARING_DATA = auto()
    READING_DATA = auto()
    FIRST_BATCH = auto()
    LOADING_WEIGHTS = auto()
    INITIALIZING_WEIGHTS = auto()
    COMPILING = auto()
    EVALUATING = auto()
    OWN_CODE = auto()
    OTHER = auto()  # In a library, or not sampled.
    WAITING_FOR_RANKS = auto()


_COMPILER = (
    *("torch._dynamo.symbolic_convert", "torch._dynamo.output_graph", "torch._dynamo.guards"),
    *("torch._inductor.compile_fx", "torch._inductor.codecache", "triton.compiler"),
    "torch.utils.cpp_extension",
)
# Inductor runs these only for a graph that is not in its cache.
_CODE_GENERATION = ("torch._inductor.graph", "torch._inductor.cpp_builder", "triton.compiler")
_RANKS = (
    *("torch.distributed.distributed_c10d", "torch.distributed.rendezvous"),
    *("torch.distributed.utils", "torch.multiprocessing.spawn", "torch.distributed.elastic"),
    "filelock",
)
_WEIGHT_FILES = ("safetensors", "torch.hub", "torch.distributed.checkpoint", "huggingface_hub")
_DATA_LIBRARIES = (
    *("datasets", "torchvision.datasets", "torchaudio.datasets", "torch.utils.data", "tokenizers"),
    *("pandas", "polars", "pyarrow", "sklearn", "PIL", "h5py", "nltk", "spacy", "tiktoken"),
    *("csv", "glob", "gzip", "tarfile", "zipfile"),
)
_ARRAY_FILES = ("torch.serialization", "numpy.lib.format", "numpy.lib._format_impl")

_DATA_WORDS = re.compile(
    r"data(?!_?parallel|class)|corpus|token|vocab|preproc|featur|images|samples|shard|csv|parquet"
)
_WEIGHT_WORDS = re.compile(r"weights|checkpoint|ckpt|pretrained|state_dict|load_?model")
_EVALUATION_WORDS = re.compile(r"(?<![a-z])(eval|validat|sanity)")


def activity_of(stack: Stack, has_other_ranks: bool) -> Activity:
    users = users_frames(stack)
    inner = beneath_the_user(stack)
    if _runs_in(stack, _COMPILER):
        return Activity.COMPILING
    library = imported_library(stack)
    if library == "torch":
        return Activity.IMPORTING_TORCH
    if library is not None:
        return Activity.LIBRARY_IMPORTS
    if has_other_ranks and (_runs_in(inner, _RANKS) or _polls_for_a_file(users)):
        return Activity.WAITING_FOR_RANKS
    is_in_a_timed_call = any(frame.function == marks.CALL_BOUNDARY for frame in stack)
    is_loading = _runs_in(stack, ("torch.utils.data.dataloader",))
    if is_in_a_timed_call and any(_EVALUATION_WORDS.search(f.function.lower()) for f in stack):
        return Activity.EVALUATING
    if is_loading:
        return Activity.FIRST_BATCH
    if is_in_a_timed_call:
        return Activity.EVALUATING
    return _by_library(inner, users) or _by_name(users) or _by_place(inner, users)


def _by_library(inner: Stack, users: list[Frame]) -> Activity | None:
    if _runs_in(inner, _DATA_LIBRARIES):
        return Activity.PREPARING_DATA
    if _runs_in(inner, _ARRAY_FILES):
        is_torchs = _runs_in(inner, ("torch.serialization",))
        if _by_name(users) is Activity.PREPARING_DATA or not is_torchs:
            return Activity.READING_DATA
        return Activity.LOADING_WEIGHTS
    if _runs_in(inner, _WEIGHT_FILES) or any("from_pretrained" in f.function for f in inner):
        return Activity.LOADING_WEIGHTS
    if _runs_in(inner, ("torch.nn.init",)):
        return Activity.INITIALIZING_WEIGHTS
    return None


def _by_name(users: list[Frame]) -> Activity | None:
    """Go by the names of the user's functions, innermost first, and then by those on the line."""
    names = [frame.function for frame in reversed(users)]
    names += [" ".join(frame.uses) for frame in users[-1:]]
    for name in map(str.lower, names):
        if _WEIGHT_WORDS.search(name):
            return Activity.LOADING_WEIGHTS
        if _DATA_WORDS.search(name):
            return Activity.PREPARING_DATA
    return None


def _by_place(inner: Stack, users: list[Frame]) -> Activity:
    if any(frame.function == "<module>" for frame in users[1:]):
        return Activity.OWN_IMPORTS
    if any(_EVALUATION_WORDS.search(frame.function.lower()) for frame in users):
        return Activity.EVALUATING
    if inner or not users:
        return Activity.OTHER
    return Activity.OWN_CODE


def _polls_for_a_file(users: list[Frame]) -> bool:
    return any(
        "sleep" in frame.uses and not frame.function_uses.isdisjoint({"exists", "isfile"})
        for frame in users[-1:]
    )


def builds_a_data_set(stack: Stack, loader_lines: set[str]) -> bool:
    """Return whether it constructs an object of the user's that goes into a DataLoader."""
    return any(
        callee.function.endswith(".__init__")
        and any(f"{caller.file}:{line}" in loader_lines for line in (caller.line, *caller.feeds))
        for caller, callee in pairwise(users_frames(stack))
    )


def generates_code(stack: Stack) -> bool:
    """Return whether this is the part of compiling that a filled cache skips."""
    return _runs_in(stack, _CODE_GENERATION)


def imported_library(stack: Stack) -> str | None:
    """Return the package that is being imported, "" if that is unknown, or None if none is."""
    for caller, frame in pairwise((Frame(""), *beneath_the_user(stack))):
        module = frame.module or ""
        is_run_as_main = caller.function == "_run_code"  # As by `python -m`.
        if frame.function == "<module>" and not is_run_as_main:
            return module.partition(".")[0]
        if module.startswith("importlib._bootstrap"):
            return ""
    return None


def _runs_in(stack: Stack, packages: tuple[str, ...]) -> bool:
    """Return whether a function of these packages is running. Importing them does not count."""
    return is_in((frame for frame in stack if frame.function != "<module>"), packages)
