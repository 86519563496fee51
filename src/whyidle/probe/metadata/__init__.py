"""Records what the job runs on, its settings and its resource usage."""
