"""The errors that a user can cause, and fix. `cli.main` prints each as one line."""

DEBUG_VARIABLE = "WHYIDLE_DEBUG"  # If it is 1, an unexpected error is raised, and not summed up.


class WhyidleError(Exception):
    """A failure whose message is one line that names the cause."""

    exit_code = 2


class UnreadableError(WhyidleError, ValueError):
    """Input that whyidle cannot read. `whyidle.load()` documents it as a ValueError."""
