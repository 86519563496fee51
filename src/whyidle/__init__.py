"""Find out why a PyTorch job leaves its GPU idle."""

from whyidle.api import load, span, start, step, summary
from whyidle.version import __version__ as __version__

__all__ = ["load", "span", "start", "step", "summary"]
