"""Samples the job's Python stacks."""
