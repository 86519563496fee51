"""Finds lines and causes in stack samples."""
