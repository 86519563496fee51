"""Turns accounts into a report: one plain function per finding, its threshold beside it."""
