"""Runs a script with no whyidle, and prints its mean step between two steps, in milliseconds.

    python stopwatch.py RESULT_FILE COUNTS FIRST_STEP LAST_STEP SCRIPT ARGS...

COUNTS names what a step is: one of COUNTERS.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch


class Stopwatch:
    """Counts steps, and ends the script at the last one."""

    def __init__(self, result: Path, first_step: int, last_step: int) -> None:
        self._result = result
        self._first_step = first_step
        self._last_step = last_step
        self._count = 0
        self._began_s = 0.0

    def count_step(self, *_: object) -> None:
        self._count += 1
        if self._count == self._first_step:
            self._began_s = time.perf_counter()
        if self._count == self._last_step:
            elapsed_ms = (time.perf_counter() - self._began_s) * 1000
            self._result.write_text(str(elapsed_ms / (self._last_step - self._first_step)))
            sys.exit()


def count_backward_passes(stopwatch: Stopwatch) -> None:
    original = torch.autograd.backward

    def backward(*args, **kwargs):
        original(*args, **kwargs)
        stopwatch.count_step()

    torch.autograd.backward = backward


def count_model_calls(stopwatch: Stopwatch) -> None:
    def find_the_model(module, _):
        if next(module.parameters(), None) is not None:
            handle.remove()  # A global hook would slow every submodule.
            module.register_forward_hook(stopwatch.count_step)

    handle = torch.nn.modules.module.register_module_forward_pre_hook(find_the_model)


def count_transitions(stopwatch: Stopwatch) -> None:
    from gymnasium.envs.classic_control import CartPoleEnv

    original = CartPoleEnv.step

    def step(environment, action):
        stopwatch.count_step()
        return original(environment, action)

    CartPoleEnv.step = step


COUNTERS = {
    "backward_passes": count_backward_passes,
    "model_calls": count_model_calls,
    "transitions": count_transitions,
}


def main() -> None:
    result, counts, first_step, last_step, *sys.argv = sys.argv[1:]
    stopwatch = Stopwatch(Path(result), int(first_step), int(last_step))
    COUNTERS[counts](stopwatch)
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
