"""The types that the layers pass to each other. They judge nothing, and do no I/O."""
