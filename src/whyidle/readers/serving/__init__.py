"""What inference servers and their load generators write."""
