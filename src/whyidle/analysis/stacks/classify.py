"""Sorts the stacks sampled outside the model by cause, and by the line of the loop behind them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from whyidle.analysis.stacks.hotspots import beneath_the_user, owner_of, users_frames
from whyidle.journal import marks
from whyidle.model.stack import Frame, Stack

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
_SLOW_BY_NAME = {
    "a checkpoint": re.compile("checkpoint|ckpt|save|upload", re.IGNORECASE),
    "validation": re.compile("validat|(?<![a-z])eval", re.IGNORECASE),
}

_LISTENING_MODULES = ("selectors", "socketserver", "queue", "concurrent.futures", "zmq", "redis")
_LISTENING_CALLS = {"input", "stdin", "accept", "select"}

PAUSED = "a pause"


def is_in(stack: Iterable[Frame], modules: tuple[str, ...]) -> bool:
    dotted = tuple(f"{module}." for module in modules)
    return any(f"{frame.module}.".startswith(dotted) for frame in stack)


def direct_cause(stack: Stack) -> str | None:
    """From the calls that are under way."""
    users = users_frames(stack)
    in_libraries = {frame.function.rpartition(".")[2] for frame in stack if frame.module}
    # A line that is calling into Python shows what it calls; names matter for calls into C.
    on_the_line = users[-1].uses if users else frozenset()
    if "empty_cache" in in_libraries | on_the_line:
        return "empty_cache"
    if is_in(stack, _CHECKPOINT_MODULES):
        return "checkpoint"
    if is_in(stack, _LOGGING_MODULES):
        return "logging"
    if {"gc", "collect"} <= on_the_line:
        return "gc"
    saves = not _CHECKPOINT_CALLS.isdisjoint(in_libraries | on_the_line)
    return "checkpoint" if saves else None


def purpose(helpers: list[Frame], line: Frame | None) -> str | None:
    """From what else the functions called by the loop's `line` do, innermost first."""
    uses = [frame.function_uses for frame in reversed(helpers)]
    if any(not _CHECKPOINT_CALLS.isdisjoint(names) for names in uses):
        return "checkpoint"
    uses += [line.uses] if line else []
    return "logging" if any(not _LOGGING_CALLS.isdisjoint(names) for names in uses) else None


def long_chore(stack: Stack) -> str | None:
    """Names do count here, since all that a wrong guess does is put off an alarm."""
    if is_in(stack, _DEBUGGER_MODULES):
        return PAUSED
    if is_in(stack, _COMPILER_MODULES):
        return "the compiler"
    helpers = [frame for frame in users_frames(stack)[1:] if "backward" not in frame.function_uses]
    if "checkpoint" in (direct_cause(stack), purpose(helpers[-2:], None)):
        return "a checkpoint"
    # Activation checkpointing is torch's, and no chore.
    names = " ".join(frame.function for frame in stack if not is_in([frame], ("torch",)))
    return next((chore for chore, words in _SLOW_BY_NAME.items() if words.search(names)), None)


def may_wait_for_the_device(stack: Stack) -> bool:
    users, below = users_frames(stack), beneath_the_user(stack)
    if any(frame.function.endswith("synchronize") for frame in below):
        return True
    if not users or _SYNCING_CALLS.isdisjoint(users[-1].uses):
        return False
    return all(is_in([frame], _THIN_WRAPPERS) for frame in below)


def is_own_python(stack: Stack) -> bool:
    """Running the user's code, or a library that it called, and not torch's."""
    inside = [i for i, frame in enumerate(stack) if frame.function == marks.CALL_BOUNDARY]
    called = stack[inside[0] :] if inside else stack
    below = beneath_the_user(called)
    return bool(users_frames(called)) and not is_in(below, ("torch", "whyidle", "importlib"))


def captures_a_traceback(stack: Stack) -> bool:
    """Anomaly detection does, for every operator."""
    return is_in(stack, ("traceback", "torch.fx.traceback"))


def hands_a_batch_over(stack: Stack) -> bool:
    return is_in(stack, _HANDOFF_MODULES)


def listens(stack: Stack) -> bool:
    """Of a blocked thread: it waits on a socket or a queue."""
    users, below = users_frames(stack), beneath_the_user(stack) or stack[-1:]
    if is_in(below, _LISTENING_MODULES) and not is_in(below, _LOGGING_MODULES):
        return True
    return not users or not _LISTENING_CALLS.isdisjoint(users[-1].uses)


def pauses(stack: Stack) -> bool:
    return any("sleep" in frame.uses for frame in users_frames(stack)[-1:])


def generates(stack: Stack) -> bool:
    return is_in(stack, ("transformers.generation", "transformers.tokenization_utils_base"))


def is_one_requests_thread(stack: Stack) -> bool:
    """It ends with its request, so the wait for the next is never sampled."""
    return any(frame.function.endswith("process_request_thread") for frame in stack)


def uses_autocast(stack: Stack) -> bool:
    return is_in(stack, ("torch.amp",)) or any("autocast" in f.function_uses for f in stack)


BATCHES = "batches"  # Code outside any DataLoader whose result goes into the model.
NEIGHBOURING_LINES = 3


class Classifier:
    """Puts stacks into groups: one for each known cause, and one for each other piece of code."""

    def __init__(self, model_calls: list[Frame]) -> None:
        self._calling: dict[tuple[str | None, str], list[Frame]] = {}
        for frame in model_calls:
            self._calling.setdefault((frame.file, frame.function), []).append(frame)
        self._groups: list[tuple[str, object, int]] = []  # Cause, code and line.

    def cause_of(self, group: int) -> str:
        return self._groups[group][0]

    def groups_of(self, cause: str) -> list[int]:
        return [group for group, its in enumerate(self._groups) if its[0] == cause]

    def group_of(self, stack: Stack) -> int:
        cause, code, line = self._describe(stack)
        for group, (its_cause, its_code, its_line) in enumerate(self._groups):
            if (cause, code) == (its_cause, its_code) and abs(
                line - its_line
            ) <= NEIGHBOURING_LINES:
                return group
        self._groups.append((cause, code, line))
        return len(self._groups) - 1

    def _describe(self, stack: Stack) -> tuple[str, object, int]:
        direct = direct_cause(stack)
        if any(frame.function == marks.CALL_BOUNDARY for frame in stack):
            return (direct, None, 0) if direct else ("user_code", owner_of(stack), 0)
        users = users_frames(stack)
        drivers = [i for i, f in enumerate(users) if (f.file, f.function) in self._calling]
        loop = users[drivers[-1]] if drivers else None
        helpers = users[drivers[-1] + 1 :] if drivers else users[1:]
        if loop and helpers and helpers[0].function.endswith(">"):
            helpers = helpers[1:]  # A comprehension is part of its line.
        if loop and self._makes_a_batch(loop):
            return (direct if direct in ("gc", "empty_cache") else BATCHES), None, 0
        if cause := direct or purpose(helpers, loop):
            return cause, None, 0
        if helpers or loop is None:
            return "user_code", owner_of(tuple(helpers[:1]) or stack), 0
        return "user_code", (loop.file, loop.function), loop.line

    def _makes_a_batch(self, frame: Frame) -> bool:
        """Its result goes into the model, and does not come out of it."""
        calls = self._calling[frame.file, frame.function]
        if any(call.line == frame.line for call in calls):  # An argument, or else a consumer.
            return any(call.line == frame.line and frame.offset < call.offset for call in calls)
        lines = {call.line for call in calls}
        return not lines.isdisjoint(frame.feeds) and lines.isdisjoint(frame.fed_by)
