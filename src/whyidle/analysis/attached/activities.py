"""Tells from a stack alone what the probe's marks would have said."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto

from whyidle.analysis.loader.builder import HF_TRAINER
from whyidle.analysis.stacks import classify
from whyidle.analysis.stacks.hotspots import beneath_the_user, users_frames
from whyidle.journal import marks
from whyidle.model.stack import Frame, Stack


class Activity(Enum):
    """The call that a stack is in."""

    STARTING = auto()  # An import, or the compiler.
    INPUT = auto()
    COPY = auto()
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()
    CLIP = auto()
    COLLECTIVE = auto()
    OTHER = auto()


_DATALOADER = "torch.utils.data.dataloader"
_FETCHERS = "torch.utils.data._utils.fetch"
_STARTING = ("importlib._bootstrap", "torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_LOADERS = ("accelerate.data_loader", "torchdata", "webdataset", "nvidia.dali.plugin")
_COMPILED = (
    *("torch.generated", "torch._functorch._aot_autograd", "torch._inductor", "torch.cuda.graphs"),
    "transformers.generation",
)
# These are modules too, but have no weights.
_NOT_MODELS = ("torchvision.transforms", "torchaudio.transforms", "kornia", "torchmetrics")
_LOSS_NAMES = re.compile("loss$|entropy|kl_div")
_COLLECTIVES = (
    *("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"),
    "torch.distributed._functional_collectives",
)
_DISTRIBUTED = ("torch.distributed", "torch.nn.parallel.distributed", "deepspeed")
_COPY_CALLS = {"send_to_device", "move_data_to_device", "_prepare_inputs"}
_CLOSURES = {"closure", "_wrap_closure", "training_step"}
_OPENING_CALLS = {"__iter__", "__del__", "_shutdown_workers"}
_WAITING_CALLS = {"select", "poll", "wait", "_poll", "_wait_for_tstate_lock"}
_QUEUES = ("queue", "multiprocessing", "concurrent.futures")
_COPYING_NAMES = {"to", "cuda"}
_SYNCING_NAMES = {
    *(*marks.SYNC_METHODS, "__format__", "format", "float", "int", "bool", "str", "print"),
    *_COPYING_NAMES,
}
# Trainers call these only to evaluate, and those only to train.
_EVALUATION_CALLS = {"evaluation_loop", "_evaluation_step", "validation_step", "evaluate"}
_TRAINING_CALLS = {"_inner_training_loop", "_fit_impl"}
_VALIDATION_NAMES = re.compile("validat|(?<![a-z])eval", re.IGNORECASE)
_ENVIRONMENTS = ("gym", "gymnasium", "envpool", "transformers.generation")


def call_of(frame: Frame) -> str:
    """Return the function's name without its class, which older Pythons do not give."""
    return frame.function.rpartition(".")[2]


def _first(stack: Stack, test: Callable[[Frame], bool]) -> int | None:
    return next((index for index, frame in enumerate(stack) if test(frame)), None)


def _has_prefix(frame: Frame, prefixes: tuple[str, ...]) -> bool:
    return (frame.module or "").startswith(prefixes)


def _loads(frame: Frame) -> bool:
    if frame.module == _DATALOADER:
        return call_of(frame) in ("__next__", *_OPENING_CALLS)
    return _has_prefix(frame, _LOADERS) and call_of(frame) in ("__iter__", "__next__")


def _runs_the_model(frame: Frame) -> bool:
    if frame.module == "torch.nn.modules.module":
        return call_of(frame) == "_call_impl"
    if frame.module == "torch._dynamo.eval_frame":
        return call_of(frame) == "compile_wrapper"
    return call_of(frame) == "forward" or _has_prefix(frame, _COMPILED)


def _runs_backward(frame: Frame) -> bool:
    is_torchs = _has_prefix(frame, ("torch.autograd", "torch._tensor"))
    return is_torchs and call_of(frame) in ("backward", "grad", "_engine_run_backward")


def _updates(frame: Frame) -> bool:
    call = call_of(frame)
    if _has_prefix(frame, ("torch.optim.lr_scheduler",)):
        return False
    if _has_prefix(frame, ("torch.optim", "torch.amp.grad_scaler")):
        return call in ("wrapper", "step")
    return _has_prefix(frame, ("deepspeed",)) and call == "_take_model_step"


def _clips(frame: Frame) -> bool:
    return _has_prefix(frame, ("torch.nn.utils.clip_grad",)) or call_of(frame) == "unscale_"


def activity_of(stack: Stack) -> Activity:
    if any(_has_prefix(frame, _STARTING) for frame in stack):
        return Activity.STARTING
    if any(frame.module and call_of(frame) in _COPY_CALLS for frame in stack):
        return Activity.COPY
    if any(map(_loads, stack)):  # Transforms are often modules too.
        return Activity.INPUT
    if any(_has_prefix(frame, _COLLECTIVES) for frame in stack) and not classify.direct_cause(
        stack
    ):
        return Activity.COLLECTIVE
    if any(map(_runs_backward, stack)):
        return Activity.BACKWARD
    update = _first(stack, _updates)
    if update is not None and not any(map(_is_a_closure, stack[update:])):
        return Activity.UPDATE
    if any(map(_clips, stack)):
        return Activity.CLIP
    call = _first(stack, _runs_the_model)
    if call is not None and not any(_has_prefix(frame, _NOT_MODELS) for frame in stack[: call + 2]):
        return Activity.FORWARD
    return Activity.OTHER


def _is_a_closure(frame: Frame) -> bool:
    """optimizer.step(closure) runs the user's whole step before it does anything itself."""
    return call_of(frame) in _CLOSURES or call_of(frame) == "_call_impl"


def above_the_call(stack: Stack) -> Stack:
    """Return the frames that lead to the model, a loader, a backward pass or an update."""
    call = _first(stack, lambda frame: _loads(frame) or _runs_backward(frame))
    if call is None:
        call = _first(stack, _runs_the_model)
    if call is None:
        call = _first(stack, _updates)
    return stack[:call]


def site_of(stack: Stack) -> tuple[str | None, ...]:
    """Return the user's lines that lead to a call."""
    return tuple(frame.where for frame in users_frames(above_the_call(stack)))


def computes_a_loss(stack: Stack) -> bool:
    """Return whether it is a loss, or a tensor's operator in the step that a trainer calls."""
    names = (call_of(frame) for frame in stack if frame.file or _has_prefix(frame, ("torch.nn",)))
    if any(_LOSS_NAMES.search(name) and not name.startswith(("log", "plot")) for name in names):
        return True
    users = users_frames(stack)
    is_torchs = all(_has_prefix(frame, ("torch.",)) for frame in beneath_the_user(stack))
    return bool(users) and call_of(users[-1]) == "training_step" and is_torchs


def is_distributed(stack: Stack) -> bool:
    return any(_has_prefix(frame, _DISTRIBUTED) for frame in stack)


def is_named_validation(stack: Stack) -> bool:
    return any(
        call_of(frame) in _EVALUATION_CALLS
        or (frame.file and _VALIDATION_NAMES.search(call_of(frame)))
        for frame in above_the_call(stack)
    )


def is_under_a_trainer(stack: Stack) -> bool:
    return any(frame.module and call_of(frame) in _TRAINING_CALLS for frame in stack)


def is_under_hf_trainer(stack: Stack) -> bool:
    return any(frame.module == HF_TRAINER for frame in stack)


def collects_experience(stack: Stack) -> bool:
    """Return whether it steps an environment or generates, which validation may be mistaken for."""
    steps_one = any({"env", "envs"} & frame.uses and "step" in frame.uses for frame in stack)
    return steps_one or any(_has_prefix(frame, _ENVIRONMENTS) for frame in stack)


def may_sync(stack: Stack) -> bool:
    """Return whether a thread with this stack may only be waiting for its GPU."""
    if classify.may_wait_for_the_device(stack):
        return True
    below = beneath_the_user(stack)
    if below:  # A trainer's own lines are not read, and its logging calls .item().
        is_printing = any(_has_prefix(frame, ("torch._tensor",)) for frame in below)
        return is_printing or (_is_under_a_framework(below) and not classify.direct_cause(stack))
    # A line has no names if its source could not be read.
    return any(not frame.uses or _SYNCING_NAMES & frame.uses for frame in stack[-1:])


def _is_under_a_framework(frames: Stack) -> bool:
    frameworks = ("torch", "transformers", "lightning", "pytorch_lightning", "accelerate")
    return _has_prefix(frames[-1], (*frameworks, "deepspeed"))


def copies(stack: Stack) -> bool:
    return any(not _COPYING_NAMES.isdisjoint(frame.uses) for frame in stack[-1:])


def waits_for_work(stack: Stack) -> bool:
    """Return whether its line may wait for an asynchronous collective."""
    return any("wait" in frame.uses for frame in stack[-1:])


def inside_the_loader(stack: Stack) -> Stack:
    """Return the frames from a loader's call on, or none."""
    call = _first(stack, _loads)
    if call is None:
        return ()
    return stack[call:]


def inside_the_fetch(stack: Stack) -> Stack:
    """Return the frames from the fetcher's on, or none."""
    fetch = _first(stack, lambda frame: frame.module == _FETCHERS)
    if fetch is None:
        return ()
    return stack[fetch:]


def opens_a_pass(stack: Stack) -> bool:
    """Return whether a DataLoader starts or stops its workers."""
    return any(frame.module == _DATALOADER and call_of(frame) in _OPENING_CALLS for frame in stack)


def waits_on_a_queue(stack: Stack) -> bool:
    """Return whether it waits for another thread or process of the job."""
    below = beneath_the_user(stack)
    is_waiting = any(call_of(frame) in _WAITING_CALLS for frame in below[-2:])
    return is_waiting and any(_has_prefix(frame, _QUEUES) for frame in below)


def passes_a_batch_on(stack: Stack) -> bool:
    """Return whether a worker's thread pickles or sends a batch, or the trainer's pins one."""
    is_its_job = any(call_of(frame) in ("_feed", "_pin_memory_loop") for frame in stack)
    return is_its_job and call_of(stack[-1]) not in _WAITING_CALLS
