"""Reads the metrics of inference servers, and the results of their load generators."""
