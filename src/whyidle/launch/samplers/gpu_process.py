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

_NO_MORE = b"null\n"


def sample_gpus_apart(with_programs: bool) -> Iterator[Notes]:
    """Yield what `gpus.sample_gpus` yields, one reading for each request."""
    (their_input, requests), (answers, their_output) = os.pipe(), os.pipe()
    pipes = {end: os.fstat(end) for end in (requests, answers)}
    try:
        try:
            subprocess.run(
                own_python(__name__, json.dumps(with_programs)),
                stdin=their_input,
                stdout=their_output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        with open(answers, "rb", closefd=False) as lines:
            while (line := lines.readline()).endswith(b"\n"):
                if line == _NO_MORE:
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
    return [end for end, identity in pipes.items() if is_still_open(end, identity)]


def main(with_programs: str) -> None:
    """Print a reading, and another for each line of input, until the input ends."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.fork():  # Under whyidle.start(), a job that waits for its children must not meet us.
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
