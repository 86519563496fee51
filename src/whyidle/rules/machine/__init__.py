"""Findings about the machine: its GPUs, cores, memory and disks."""
