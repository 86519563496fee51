"""From the accounts of profiler traces to a report."""
