"""Sums up the readings of GPUs and hosts."""
