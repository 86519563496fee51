"""Reads the GPUs in a process of its own, so that a crash inside NVML takes nothing with it."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

from whyidle.journal import Notes, is_still_open
from whyidle.launch.command import own_python
from whyidle.model.gaps import no_gpu_readings

_END_OF_READINGS = b"null\n"


def sample_gpus_in_subprocess(with_programs: bool) -> Iterator[Notes]:
    """Yield what `gpus.sample_gpus` yields, one reading for each request."""
    child_stdin, requests = os.pipe()
    answers, child_stdout = os.pipe()
    pipes = {end: os.fstat(end) for end in (requests, answers)}
    try:
        try:
            subprocess.run(
                own_python(__name__, json.dumps(with_programs)),
                stdin=child_stdin,
                stdout=child_stdout,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            os.close(child_stdin)
            os.close(child_stdout)
        with open(answers, "rb", closefd=False) as lines:
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                if line == _END_OF_READINGS:
                    return
                yield json.loads(line)
                if len(_still_ours(pipes)) < len(pipes):
                    return
                with contextlib.suppress(BrokenPipeError):
                    os.write(requests, b"\n")
        yield [no_gpu_readings("The process that calls NVML crashed.").as_note()]
    finally:
        for end in _still_ours(pipes):
            os.close(end)


def _still_ours(pipes: dict[int, os.stat_result]) -> list[int]:
    """Return the pipe ends that are still open. Under whyidle.start(), the job may close them."""
    return [end for end, identity in pipes.items() if is_still_open(end, identity)]


def main(with_programs: str) -> None:
    """Print a reading, and another for each line of input, until the input ends."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Detach, so that a job under whyidle.start() that waits for its children does not wait for us.
    if os.fork():
        os._exit(0)
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_answer, args=(json.loads(with_programs), requests)).start()
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)  # Even if the other thread hangs in the driver.


def _answer(with_programs: bool, requests: queue.SimpleQueue[str]) -> None:
    try:
        from whyidle.launch.samplers.gpus import sample_gpus

        for notes in sample_gpus(with_programs):
            print(json.dumps(notes), flush=True)
            requests.get()
        print(json.dumps(None), flush=True)
    except Exception as error:  # noqa: BLE001  (Such as a missing package.)
        gap = no_gpu_readings(f"{type(error).__name__}: {error}")
        print(json.dumps([gap.as_note()]), json.dumps(None), sep="\n", flush=True)
    finally:
        os._exit(0)
