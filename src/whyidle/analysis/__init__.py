"""Measures where a job's time went. It gives numbers, and never a sentence or a verdict."""
