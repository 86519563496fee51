"""Records a job from inside it. It needs only the standard library and the job's torch.

`hooks` wraps PyTorch's calls. Each wrapper adds marks to the `recorder`, and `writer` appends
those to the process's journal from background threads. Every hook runs behind a `guard`.
"""

from __future__ import annotations

import os
import time

from whyidle.probe.import_hook import when_imported

FOLDER_VARIABLE = "WHYIDLE_RUN"
HANG_VARIABLE = "WHYIDLE_HANG_AFTER_S"
PROFILE_VARIABLE = "WHYIDLE_PROFILE_AFTER"
STEPS_VARIABLE = "WHYIDLE_STEPS"  # Set only if the run has a limit. 0 if that is a time.
TRIAL_VARIABLE = "WHYIDLE_TRIAL"

run_folder: str | None = None


def is_compiling() -> bool:
    """Return whether torch.compile is at work. torch's own function replaces this one."""
    return False


def activate(folder: str, is_starting_up: bool = False) -> None:
    """Record this process into a run folder, from the moment that it has imported torch.

    If Python itself is still starting, the job's start-up is sampled too.
    """
    global run_folder
    was_active = run_folder is not None
    run_folder = folder
    if was_active:
        return
    started_unix_s = time.time()

    def install(import_s: float | None) -> None:
        from whyidle.probe import hooks
        from whyidle.probe.recorder import recorder

        recorder.describe(started_unix_s=started_unix_s, import_torch_s=import_s)
        hooks.install()

    if TRIAL_VARIABLE in os.environ:
        from whyidle.probe import trial

        trial.choose_hooks()
        when_imported("torch", install)
        trial.begin()
    elif is_starting_up:
        from whyidle.probe import startup_sampler

        when_imported("torch", install, before=startup_sampler.begin())
    else:
        when_imported("torch", install)
