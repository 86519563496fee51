"""Prepares every Python that a test starts."""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder

# Walking torch's objects, during imports, compilation and exit, is much of a short job's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


class HideNeighbours:
    """Keeps launchers from reading how busy the cores are, unless SHOW_NEIGHBOURS is set.

    Tests share their cores, so any job on the real clock would rightly blame the other tests.
    """

    def find_spec(self, name, path, target=None):
        if name != "whyidle.launch.samplers.busy_cores":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hide(module):
            execute(module)
            read = module.read_busy_time
            module.read_busy_time = lambda *args: (
                read(*args) if "SHOW_NEIGHBOURS" in os.environ else {}
            )

        spec.loader.exec_module = execute_and_hide
        return spec


# A forked job runs this file a second time.
if not any(type(finder).__name__ == "HideNeighbours" for finder in sys.meta_path):
    sys.meta_path.insert(0, HideNeighbours())
