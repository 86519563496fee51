"""Starts a job, and samples the machine beside it."""
