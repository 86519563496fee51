"""The release of whyidle, which each summary names."""

__version__ = "0.1.0"
