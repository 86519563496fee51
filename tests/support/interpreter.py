"""Does in a forked child what `python ARGS` would do, but keeps the libraries that are imported.

It runs whyidle's own programs, torchrun, and scripts that begin with `PRELUDE`. The first two
fork such children in turn, so `whyidle run train.py` has its usual tree of processes. A script
imports whyidle anew, through the real `sitecustomize`, and starts its own children by exec.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import logging
import multiprocessing.util
import os
import runpy
import signal
import sys
import tempfile
import threading
import types
from os import _exit  # The probe replaces the one in `os`.
from pathlib import Path
from subprocess import Popen

PRELUDE_LINE = "import atexit, gc, inspect, json, multiprocessing, os, sys, time"
DEMO_JOB = "whyidle.demo_job"
TORCHRUN = "torch.distributed.run"
TEST_SERVERS = ("support.scripts", "support.workload")

_start_by_exec = Popen.__init__
_loader_path = os.environ.get("LD_LIBRARY_PATH")
_own_entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
_library_path = [entry for entry in sys.path[1:] if entry not in _own_entries]
# If these were collected, their files would close descriptors that have been used again.
_replaced = []


def _words_of(command):
    """Return Python's arguments, less -u, or none if the command is another program."""
    if not isinstance(command, list | tuple) or command[0] != sys.executable:
        return []
    words = list(map(str, command[1:]))
    return words[1:] if words[:1] == ["-u"] else words


def _is_a_helper(words):
    """Return whether this is one of whyidle's own helpers, such as a trial's supervisor."""
    return words[:3] == ["-I", "-S", "-c"] and "; from whyidle." in words[3]


def can_run(command, cwd):
    words = _words_of(command)
    if not words:
        return False
    if words[0] == "-m":
        return words[1] in ("whyidle", DEMO_JOB, TORCHRUN, *TEST_SERVERS)
    if words[0].startswith("-"):
        return _is_a_helper(words)
    with contextlib.suppress(OSError, ValueError):
        return Path(cwd, words[0]).read_text().startswith(PRELUDE_LINE)
    return False


def take_the_place_of_exec():
    """Make this process's `Popen` run in the forked child whatever can be run there."""

    def start(self, args, *rest, preexec_fn=None, **options):
        def prepare_and_run():
            if preexec_fn:
                preexec_fn()
            if can_run(args, os.curdir):  # Only now, since a trial's directory is entered last.
                _run_and_exit(args, dict(options.get("env") or os.environ))

        words = _words_of(args)
        if words and (not words[0].startswith("-") or can_run(args, os.curdir)):
            _start_by_exec(self, args, *rest, preexec_fn=prepare_and_run, **options)
        else:
            _start_by_exec(self, args, *rest, preexec_fn=preexec_fn, **options)

    Popen.__init__ = start


def _run_and_exit(command, env):
    status = 1
    try:
        try:
            _reset_the_process(env, is_unbuffered=command[1] == "-u" or "PYTHONUNBUFFERED" in env)
            _run(_words_of(command))
            status = 0
        except SystemExit as request:
            status = _status_of(request.code)
        except BaseException as error:  # noqa: BLE001
            sys.last_value = error
            sys.excepthook(type(error), error, error.__traceback__)
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        _exit(status)


def _status_of(code):
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1


def _reset_the_process(env, is_unbuffered):
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(descriptor):
                os.close(descriptor)  # One of them tells `Popen` that the child has started.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)

    os.environ.clear()
    os.environ.update(env)
    if env.get("LD_LIBRARY_PATH") != _loader_path:  # The loader reads it only at exec.
        ctypes.CDLL(f"{env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1")
    tempfile.tempdir = None
    sys.modules["numpy"].random.seed()
    gc.enable()
    if not _is_recorded():
        atexit._clear()
        atexit.register(logging.shutdown)
        atexit.register(multiprocessing.util._exit_function)

    _replaced.extend((sys.stdin, sys.stdout, sys.stderr))
    buffering = 1 if is_unbuffered else -1
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    sys.path[:] = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *_library_path]


def _run(words):
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if _is_a_helper(words):
        sys.argv = ["-c", *words[4:]]
        exec(compile(words[3], __file__, "exec"), vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        if words[1] in TEST_SERVERS:
            Popen.__init__ = _start_by_exec
        sys.path.insert(0, os.getcwd())
        if words[1] in (DEMO_JOB, TORCHRUN):
            _start_the_probe()
        if words[1] == TORCHRUN:
            sys.modules[TORCHRUN].main()
        else:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        main.__file__ = os.path.join(os.getcwd(), words[0])
        code = compile(Path(words[0]).read_bytes(), main.__file__, "exec")
        folder = os.path.dirname(os.path.realpath(words[0]))
        Popen.__init__ = _start_by_exec
        if not _is_recorded():
            _start_the_probe()
        sys.path.insert(0, folder)
        exec(code, vars(main))


def _is_recorded():
    """Return whether the probe runs here already, as in a rank that torchrun has forked."""
    return getattr(sys.modules.get("whyidle.probe"), "run_folder", None) is not None


def _start_the_probe():
    """Start it as a new Python would: by `sitecustomize`, if the environment leads to one."""
    forget("whyidle", "sitecustomize")
    importlib.invalidate_caches()
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    if "whyidle" in sys.modules:
        hide_own_frames()


def forget(*packages):
    """Make the next import of these packages run them anew."""
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            _replaced.append(sys.modules.pop(name))


def hide_own_frames():
    """Keep the probe from taking the frames beneath a job for the user's code."""
    frames = importlib.import_module("whyidle.probe.stacks.frames")
    frames.declare_library(__file__, "whyidle/tests")
    frames.declare_library(str(Path(__file__).with_name("warm.py")), "whyidle/tests")
