"""Recognises what a sampled stack is doing, and groups stacks by cause or by line of the loop."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from whyidle.analysis.stacks.hotspots import beneath_the_user, owner_of, users_frames
from whyidle.journal import marks
from whyidle.model.stack import Frame, Stack

PAUSED = "a pause"  # The slow task of a job that sits in a debugger or a notebook.
BATCHES = "batches"  # The cause for code outside any DataLoader whose result goes into the model.
NEIGHBOURING_LINES = 3  # Lines of the loop that lie this close form one group.

_CHECKPOINT_MODULES = (
    *("torch.serialization", "torch.distributed.checkpoint", "safetensors", "joblib"),
    *("accelerate.checkpointing", "deepspeed.runtime.checkpoint_engine"),
)
_CHECKPOINT_CALLS = {
    *("save", "savez", "savez_compressed", "save_file", "save_pretrained", "save_checkpoint"),
    *("save_state", "state_dict", "pickle"),
}
_LOGGING_MODULES = (
    *("logging", "loguru", "tqdm", "rich", "csv", "pprint", "torch._tensor_str", "matplotlib"),
    *("torch.utils.tensorboard", "tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml"),
    *("neptune", "aim", "clearml", "urllib", "urllib3", "http.client", "requests", "httpx"),
)
_LOGGING_CALLS = {
    *("print", "write", "writelines", "writerow", "write_text", "flush", "fsync", "info", "debug"),
    *("warning", "wandb", "add_scalar", "add_scalars", "add_histogram", "add_image", "log_metric"),
    *("log_metrics", "log_dict", "savefig", "to_csv", "json"),
}
_SYNCING_CALLS = {
    *("[]", "nonzero", "argwhere", "where", "masked_select", "unique", "unique_consecutive"),
    *("bincount", "repeat_interleave", "equal", "allclose", "tensor", "as_tensor", "to", "numpy"),
    "synchronize",
}
_THIN_WRAPPERS = (
    *(marks.DEVICE_MODULE, "torch.functional", "torch._jit_internal", "torch._tensor"),
    *("torch.cuda", "torch.xpu", "torch.accelerator"),
)
_HANDOFF_MODULES = ("multiprocessing", "queue", "torch.utils.data._utils.pin_memory")
_COMPILER_MODULES = ("torch._dynamo.convert_frame", "torch._inductor", "torch._functorch")
_DEBUGGER_MODULES = ("pdb", "bdb", "ipdb", "debugpy", "pydevd")
_SLOW_TASK_NAMES = {
    "a checkpoint": re.compile("checkpoint|ckpt|save|upload", re.IGNORECASE),
    "validation": re.compile("validat|(?<![a-z])eval", re.IGNORECASE),
}

_LISTENING_MODULES = ("selectors", "socketserver", "queue", "concurrent.futures", "zmq", "redis")
_LISTENING_CALLS = {"input", "stdin", "accept", "select"}


def is_in(stack: Iterable[Frame], modules: tuple[str, ...]) -> bool:
    """Return whether any frame belongs to one of these modules, or to a submodule."""
    dotted = tuple(f"{module}." for module in modules)
    return any(f"{frame.module}.".startswith(dotted) for frame in stack)


def direct_cause(stack: Stack) -> str | None:
    """Return the cause that the calls under way show, if any."""
    users = users_frames(stack)
    in_libraries = {frame.function.rpartition(".")[2] for frame in stack if frame.module}
    # A line that is calling into Python shows what it calls; names matter for calls into C.
    on_the_line: frozenset[str] = frozenset()
    if users:
        on_the_line = users[-1].uses
    if "empty_cache" in in_libraries | on_the_line:
        return "empty_cache"
    if is_in(stack, _CHECKPOINT_MODULES):
        return "checkpoint"
    if is_in(stack, _LOGGING_MODULES):
        return "logging"
    if {"gc", "collect"} <= on_the_line:
        return "gc"
    if not _CHECKPOINT_CALLS.isdisjoint(in_libraries | on_the_line):
        return "checkpoint"
    return None


def _cause_by_purpose(helpers: list[Frame], line: Frame | None) -> str | None:
    """Return the cause suggested by what else `helpers` do. The loop's `line` calls them."""
    uses = [frame.function_uses for frame in reversed(helpers)]
    if any(not _CHECKPOINT_CALLS.isdisjoint(names) for names in uses):
        return "checkpoint"
    if line:
        uses.append(line.uses)
    if any(not _LOGGING_CALLS.isdisjoint(names) for names in uses):
        return "logging"
    return None


def slow_task(stack: Stack) -> str | None:
    """Return the task that the stack is in, if that is known to take long.

    Function names count as evidence here, since a wrong guess only puts off a hang alarm.
    """
    if is_in(stack, _DEBUGGER_MODULES):
        return PAUSED
    if is_in(stack, _COMPILER_MODULES):
        return "the compiler"
    helpers = [frame for frame in users_frames(stack)[1:] if "backward" not in frame.function_uses]
    if "checkpoint" in (direct_cause(stack), _cause_by_purpose(helpers[-2:], None)):
        return "a checkpoint"
    # Activation checkpointing is torch's, and saves no file.
    names = " ".join(frame.function for frame in stack if not is_in([frame], ("torch",)))
    return next((task for task, words in _SLOW_TASK_NAMES.items() if words.search(names)), None)


def may_wait_for_the_device(stack: Stack) -> bool:
    """Return whether the stack is in a call that can sync without any hook seeing it."""
    users = users_frames(stack)
    below = beneath_the_user(stack)
    if any(frame.function.endswith("synchronize") for frame in below):
        return True
    if not users or _SYNCING_CALLS.isdisjoint(users[-1].uses):
        return False
    return all(is_in([frame], _THIN_WRAPPERS) for frame in below)


def is_own_python(stack: Stack) -> bool:
    """Return whether the stack runs the user's code, or a library of theirs other than torch."""
    inside = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    called = stack
    if inside:
        called = stack[inside[0] :]
    below = beneath_the_user(called)
    return bool(users_frames(called)) and not is_in(below, ("torch", "whyidle", "importlib"))


def captures_a_traceback(stack: Stack) -> bool:
    """Return whether the stack records a traceback, as anomaly detection does at each operator."""
    return is_in(stack, ("traceback", "torch.fx.traceback"))


def collates(stack: Stack) -> bool:
    return any(frame.function == marks.COLLATE_BOUNDARY for frame in stack)


def hands_a_batch_over(stack: Stack) -> bool:
    return is_in(stack, _HANDOFF_MODULES)


def listens(stack: Stack) -> bool:
    """Return whether a blocked thread's stack waits on a socket or a queue."""
    users = users_frames(stack)
    below = beneath_the_user(stack) or stack[-1:]
    if is_in(below, _LISTENING_MODULES) and not is_in(below, _LOGGING_MODULES):
        return True
    return not users or not _LISTENING_CALLS.isdisjoint(users[-1].uses)


def sleeps(stack: Stack) -> bool:
    return any("sleep" in frame.uses for frame in users_frames(stack)[-1:])


def generates(stack: Stack) -> bool:
    return is_in(stack, ("transformers.generation", "transformers.tokenization_utils_base"))


def is_one_requests_thread(stack: Stack) -> bool:
    """Return whether the thread ends with its request, so that no wait for the next is sampled."""
    return any(frame.function.endswith("process_request_thread") for frame in stack)


def uses_autocast(stack: Stack) -> bool:
    return is_in(stack, ("torch.amp",)) or any("autocast" in f.function_uses for f in stack)


class _Group(NamedTuple):
    """What the stacks of one group have in common."""

    cause: str
    code: object = None  # The user's function, where the cause is only "user_code".
    line: int = 0  # Only for code in the loop itself.

    def includes(self, other: _Group) -> bool:
        is_same_code = self.cause == other.cause and self.code == other.code
        return is_same_code and abs(self.line - other.line) <= NEIGHBOURING_LINES


class Classifier:
    """Puts stacks into groups: one for each known cause, and one for each other piece of code."""

    def __init__(self, model_calls: list[Frame]) -> None:
        self._model_calls: dict[tuple[str | None, str], list[Frame]] = {}
        for frame in model_calls:
            self._model_calls.setdefault((frame.file, frame.function), []).append(frame)
        self._groups: list[_Group] = []

    def cause_of(self, number: int) -> str:
        return self._groups[number].cause

    def groups_of(self, cause: str) -> list[int]:
        return [number for number, group in enumerate(self._groups) if group.cause == cause]

    def group_of(self, stack: Stack) -> int:
        """Return the number of the stack's group, which is added if it is new."""
        described = self._describe(stack)
        for number, group in enumerate(self._groups):
            if group.includes(described):
                return number
        self._groups.append(described)
        return len(self._groups) - 1

    def _describe(self, stack: Stack) -> _Group:
        direct = direct_cause(stack)
        if any(frame.function == marks.CALL_BOUNDARY for frame in stack):
            if direct:
                return _Group(direct)
            return _Group("user_code", owner_of(stack))
        loop, helpers = self._split_at_the_loop(stack)
        if loop and self._makes_a_batch(loop):
            if direct in ("gc", "empty_cache"):
                return _Group(direct)
            return _Group(BATCHES)
        cause = direct or _cause_by_purpose(helpers, loop)
        if cause:
            return _Group(cause)
        if helpers or loop is None:
            return _Group("user_code", owner_of(tuple(helpers[:1]) or stack))
        return _Group("user_code", (loop.file, loop.function), loop.line)

    def _split_at_the_loop(self, stack: Stack) -> tuple[Frame | None, list[Frame]]:
        """Return the innermost frame that also calls the model, and the user's frames below it."""
        users = users_frames(stack)
        callers = [i for i, f in enumerate(users) if (f.file, f.function) in self._model_calls]
        if not callers:
            return None, users[1:]
        loop, *helpers = users[callers[-1] :]
        if helpers and helpers[0].function.endswith(">"):
            helpers = helpers[1:]  # A comprehension is part of its line.
        return loop, helpers

    def _makes_a_batch(self, frame: Frame) -> bool:
        """Return whether the line's result goes into the model, and does not come out of it."""
        calls = self._model_calls[frame.file, frame.function]
        if any(call.line == frame.line for call in calls):  # An argument, or else a consumer.
            return any(call.line == frame.line and frame.offset < call.offset for call in calls)
        lines = {call.line for call in calls}
        return not lines.isdisjoint(frame.feeds) and lines.isdisjoint(frame.fed_by)
