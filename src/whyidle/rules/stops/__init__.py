"""Findings about how a job stopped, as opposed to how fast it ran."""
