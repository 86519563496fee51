"""Measures what each device in a profiler trace did, and what it waited for."""
