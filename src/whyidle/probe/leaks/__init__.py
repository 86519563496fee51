"""Finds what keeps the memory in a job whose memory grows, and the line that adds to it."""
