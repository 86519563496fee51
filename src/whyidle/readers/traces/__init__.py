"""Profiler traces, a file for each format."""
