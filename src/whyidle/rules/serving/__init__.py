"""Verdicts on inference."""
