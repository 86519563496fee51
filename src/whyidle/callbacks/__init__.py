"""Callbacks that log whyidle's verdict to a framework's trackers. Import the one that you use."""
