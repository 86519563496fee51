"""Reads run folders, traces, logs and summaries into the types of `whyidle.model`."""
