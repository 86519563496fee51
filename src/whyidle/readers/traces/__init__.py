"""Reads the traces of torch.profiler and Nsight Systems."""
