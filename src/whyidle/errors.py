"""The errors that a user can cause, and fix. `cli.main` prints each as one line."""


class WhyidleError(Exception):
    """A failure whose message is one line that names the cause."""

    exit_code = 2


class UnreadableError(WhyidleError, ValueError):
    """Input that whyidle cannot read. `whyidle.load()` documents it as a ValueError."""
