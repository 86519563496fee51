"""Reinforcement learning: finds the rollouts, and measures what their time goes to."""
