"""Measures what a job does before its first step."""
