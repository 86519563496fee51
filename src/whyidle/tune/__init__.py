"""`whyidle tune`: tries changes in short trials, and proves those that work."""
