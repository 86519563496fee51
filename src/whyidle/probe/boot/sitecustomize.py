"""Python imports this at start-up when `whyidle run` has put its folder on PYTHONPATH.

It runs in any interpreter that the job starts, so it keeps to syntax that all of them accept.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start_probe():  # type: () -> None
    from importlib import util

    # Load this one package by path: the job's Python may not have it, and must not be shown
    # the rest of the launcher's environment.
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = util.spec_from_file_location("whyidle", os.path.join(package, "__init__.py"))
    if spec is None or spec.loader is None:
        return
    if "whyidle" not in sys.modules:
        sys.modules["whyidle"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["whyidle"])

    from whyidle import probe
    from whyidle.probe import membership

    if probe.TRIAL_VARIABLE in os.environ or not membership.is_a_later_job():
        probe.activate(os.environ[probe.FOLDER_VARIABLE], is_starting_up=True)


def _run_users_sitecustomize():  # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    if os.environ.get("WHYIDLE_RUN") and sys.hexversion >= 0x030A0000:
        _start_probe()
    elif os.environ.get("WHYIDLE_TRIAL"):
        os.write(2, b"whyidle: a trial cannot guard the files of a Python older than 3.10\n")
        os._exit(1)
finally:
    _run_users_sitecustomize()
