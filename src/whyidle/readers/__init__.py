"""One file per format. Each hands back something from `whyidle.model`."""
