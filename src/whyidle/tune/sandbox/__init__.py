"""Starts a job as one of the trials of `tune`, where it can change nothing outside itself."""
