"""Findings about waiting for data."""
