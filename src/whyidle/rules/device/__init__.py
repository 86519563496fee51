"""Findings about a host that leaves its GPU without work: by syncs, copies or slow launches."""
