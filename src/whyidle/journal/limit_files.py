"""The files beside the journals through which a job and its launchers keep to a limit."""

STEPPED = "limit-stepped"  # Touched about twice a second while a process takes steps.
REACHED = "limit-reached"  # The job has done enough. Every launcher then interrupts its part.
INTERRUPTED = "limit-interrupted"  # A launcher has sent SIGINT.
FAILED = "limit-failed"  # Before that, a process that trains ended in an error of its own.
ENDING = "limit-ending-{pid}"  # Before that, this process's main code ended, well or badly.
