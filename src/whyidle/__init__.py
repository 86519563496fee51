"""Find out why a PyTorch job leaves its GPU idle."""

from whyidle.api import load, span, start, step, summary

__version__ = "0.1.0"
__all__ = ["load", "span", "start", "step", "summary"]
