"""Follows a run, a machine or a server while it works, for `whyidle watch`."""
