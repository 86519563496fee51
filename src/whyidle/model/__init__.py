"""The types that the layers pass to each other. They hold no logic and do no I/O."""
