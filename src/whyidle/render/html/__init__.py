"""Renders reports and comparisons as one HTML file that works offline."""
