"""Says what keeps the memory in a MEMORY_CREEP, and how to let it go."""

from __future__ import annotations

from whyidle.analysis.machine.leaks import Holder
from whyidle.units import count, size

# Where nothing was found, by cause.
_WHERE_TO_LOOK = {
    "device": (
        "Look for tensors kept from step to step, such as `total += loss` or a list of outputs. "
        "Keep .detach().cpu() copies, or running sums."
    ),
    "host": (
        "Look for lists and caches that grow each step. A loss or output that is kept without "
        ".detach() keeps its whole graph."
    ),
    "workers": (
        "Bound any cache in the data set. Keep its index in arrays: forked workers copy a list of "
        "Python objects page by page as they read it."
    ),
}


def what_is_kept(holder: Holder) -> str:
    """Return a sentence or two on the object that keeps the memory."""
    name = f"`{holder.variable}`"
    if holder.is_copied:
        return (
            f"{name} is a {holder.type} of {count(holder.items, 'Python object')}, about "
            f"{size(holder.gained_bytes)}. Reading one changes its reference count, so each "
            "forked worker copies the page that it is on."
        )
    if holder.is_one_graph:
        words = f"{name} keeps the autograd graph of every step that went into it."
    elif not holder.added_items:
        words = f"{name} is one {holder.type} that keeps getting larger."
    else:
        items = f"{count(holder.items, 'item')} ({holder.item_type})"
        words = f"{name} keeps growing: it had {items} when last counted."
        if holder.has_graph:
            words += " Its tensors keep their autograd graphs."
    if len(holder.lines) > 1:
        words += f" It is added to at {' and '.join(holder.lines)}."
    return words


def how_to_free(holder: Holder | None, cause: str) -> str:
    if holder is None:
        return _WHERE_TO_LOOK[cause]
    name = f"`{holder.variable}`"
    if holder.is_copied:
        return (
            f"Keep {name} in NumPy or Arrow arrays, which hold no Python objects: np.array() of "
            "numbers or strings (not dtype=object), or pyarrow.array()."
        )
    if holder.has_graph:
        return f"Call .item() on a number, or .detach() on a tensor, before it goes into {name}."
    if cause == "device":
        return (
            f"Keep running sums in place of {name}, or only its last items. If all are needed, "
            "keep .cpu() copies."
        )
    if cause == "workers":
        return f"Bound {name}, as with functools.lru_cache(maxsize=N): each worker has its own."
    return f"Bound {name} or empty it as you go, or keep running sums in its place."
