"""Reads a run folder and the journals in it."""
