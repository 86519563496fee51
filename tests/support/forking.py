"""Runs each request in a fresh child of a process that has imported torch and the probe."""

import importlib
import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import traceback
from pathlib import Path

from support import interpreter, warm


class Server:
    def __init__(self, environment, module, *arguments, is_cold=False):
        start = subprocess.Popen if is_cold else warm.popen
        self._process = start(
            [sys.executable, "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def ask(self, folder, **request):
        print(json.dumps({"folder": str(folder), **request}), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer

    def close(self):
        self._process.communicate()


def start_the_probe(folder):
    from whyidle import journal, probe

    (Path(folder) / journal.FOLDER).mkdir(parents=True)
    probe.activate(folder)


def _import_the_hooks():
    """Import them once for all children. None of them does anything until it is installed."""
    from whyidle.probe import hooks

    for module in pkgutil.iter_modules(hooks.__path__, f"{hooks.__name__}."):
        importlib.import_module(module.name)


def serve(answer):
    interpreter.hide_own_frames()
    if "torch._dynamo" in sys.modules:  # A server for CUDA leaves torch to its children.
        _import_the_hooks()
    for line in sys.stdin:
        reader, writer = os.pipe()
        if child := os.fork():
            os.close(writer)
            with open(reader) as pipe:
                reply = pipe.read()
            os.waitpid(child, 0)  # Its journal is whole only now.
            print(reply or '{"error": "the child died"}', flush=True)
            continue
        os.dup2(2, 1)
        try:
            reply = answer(json.loads(line))
        except BaseException:  # noqa: BLE001
            reply = {"error": traceback.format_exc()}
        with open(writer, "w") as pipe:
            json.dump(reply, pipe)
        for worker in multiprocessing.active_children():  # As Python does when it exits.
            worker.terminate()
        os._exit(0)
