"""Groups a column's rows by value in one pass, since a trace can have thousands of threads."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyidle.model.arrays import Ints

NO_ROWS: Ints = np.zeros(0, dtype=int)


def rows_by(values: NDArray[Any]) -> dict[Any, Ints]:
    """Return the rows that hold each value. Both are in order."""
    if not len(values):
        return {}
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
    return dict(zip(ordered[firsts].tolist(), np.split(order, firsts[1:]), strict=True))
