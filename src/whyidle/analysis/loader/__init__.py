"""Measures a DataLoader: what a batch costs, and what the trainer waits for."""
