"""Cuts one process's timeline into steps and phases, and measures them."""
