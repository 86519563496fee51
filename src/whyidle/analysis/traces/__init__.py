"""From a profiler trace to what each device did, and what it waited for."""
