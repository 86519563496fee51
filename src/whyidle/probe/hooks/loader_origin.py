"""Tells who built a DataLoader, and at which of the user's lines."""

from __future__ import annotations

from typing import Any, NamedTuple

from whyidle.probe.stacks import frames

MAX_DATASETS = 64
_HF_TRAINER = "transformers.trainer"
# Lightning wraps a DataLoader's __init__, as the probe does.
_WRAPPERS = ("whyidle", "lightning.fabric.utilities.data", "lightning_fabric.utilities.data")
# These copy a loader that they are given, with its settings. A fix belongs to the original.
_REBUILDERS = (
    "accelerate.",
    "lightning.fabric.fabric",
    "lightning.pytorch.utilities.data",
    "lightning_fabric.fabric",
    "opacus.",
    "pytorch_lightning.utilities.data",
    "ray.train.",
)


class Origin(NamedTuple):
    """Where a loader's settings come from."""

    line: str | None
    library: str | None  # None if the user called DataLoader() themselves.


_origins_by_dataset: dict[int, Origin] = {}  # By id: a list takes no weak reference.


def origin_of(loader: Any) -> Origin:
    """Return the origin of a loader that the calling thread has just built."""
    libraries = _calling_libraries(loader)
    is_a_copy = bool(libraries) and libraries[0].startswith(_REBUILDERS)
    if is_a_copy and id(loader.dataset) in _origins_by_dataset:
        return _origins_by_dataset[id(loader.dataset)]
    origin = Origin(frames.user_line(frames.callers()), _builder_among(libraries))
    _origins_by_dataset[id(loader.dataset)] = origin
    if len(_origins_by_dataset) > MAX_DATASETS:
        del _origins_by_dataset[next(iter(_origins_by_dataset))]
    return origin


def _calling_libraries(loader: Any) -> list[str]:
    """Return the modules between DataLoader() and the user's code, innermost first."""
    own_modules = {base.__module__ for base in type(loader).__mro__}
    libraries = []
    for frame, _ in frames.callers():
        library = frames.library_of(frame.f_code.co_filename)
        if library is None:
            break
        # A subclass's __init__ only passes on its caller's settings.
        is_a_subclass = frame.f_code.co_name == "__init__" and library in own_modules
        if not is_a_subclass and not library.startswith(_WRAPPERS):
            libraries.append(library)
    return libraries


def _builder_among(libraries: list[str]) -> str | None:
    if _HF_TRAINER in libraries:  # Its subclasses in other packages take the same arguments.
        return _HF_TRAINER
    if not libraries or libraries[0].startswith(_REBUILDERS):
        return None
    return libraries[0].partition(".")[0]
