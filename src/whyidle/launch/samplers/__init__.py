"""Samples the GPUs, the host or an inference server while a job runs."""
