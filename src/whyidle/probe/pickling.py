"""Keeps the probe's wrappers out of the job's pickles.

cloudpickle and dill copy a function, closure and all, unless its module and name lead back to it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any


class PicklesAsOriginal(functools.partial[Any]):
    """Calls a wrapper, with no frame of its own. A pickle gets the function that it wraps."""

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((vars(self.func)["__wrapped__"],), 0)


def patch(owner: type | ModuleType, name: str, wrapper: Any) -> None:
    """Set an attribute to a wrapper, named so that a pickle refers to that attribute.

    This is for an original that goes by another name, or lives in another module.
    """
    if isinstance(owner, type):
        wrapper.__module__ = owner.__module__
        wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
    else:
        wrapper.__module__ = owner.__name__
        wrapper.__qualname__ = name
    setattr(owner, name, wrapper)
