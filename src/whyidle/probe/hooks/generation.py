"""Times Hugging Face's generate(), its tokenizers, and the loading of its models."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from whyidle.journal import marks
from whyidle.probe.guard import Guard
from whyidle.probe.hooks.syncs import line_key
from whyidle.probe.hooks.wrap import RAISED, Args, Kwargs, is_tracing, never_compile
from whyidle.probe.import_hook import when_imported
from whyidle.probe.metadata import padding_lines
from whyidle.probe.recorder import recorder

_guard = Guard("generate()")

Ending = Callable[[Any], None]  # Is given the call's result.


class _GenerationState(threading.local):
    """Where the calling thread is in generating or tokenizing."""

    depth = 0  # An assistant model generates within the main model's call.
    is_tokenizing = False
    # The length of the sequences after the first token was chosen, and after the latest.
    first_length = 0
    last_length = 0
    prompt_length = 0  # If the sequences begin with the prompt.


_state = _GenerationState()
_has_generated = False  # Until then, tokenizing is the preparation of a data set.


def _mark(moment: int, size: int = 0) -> None:
    thread = recorder.current_thread()
    if thread is not None:
        thread.mark(marks.INSTANT, 0, moment, size)


def _wrap(owner: Any, name: str, begin: Callable[[Args, Kwargs], Ending | None]) -> None:
    """Call `begin` before each call of a function, and whatever `begin` returns after it."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def whyidle_watched(*args: Any, **kwargs: Any) -> Any:
        end = None
        if not is_tracing():
            end = _guard.run(begin, args, kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if end is not None:
                _guard.run(end, result)

    never_compile(whyidle_watched)
    setattr(owner, name, whyidle_watched)


def _begin_generate(args: Args, kwargs: Kwargs) -> Ending:
    global _has_generated
    _has_generated = True
    _state.depth += 1
    if _state.depth == 1:
        _state.first_length = 0
        _state.prompt_length = 0
        _mark(marks.GENERATING, line_key())
        given = (*args[1:2], kwargs.get("inputs"), kwargs.get("input_ids"))
        prompt = next((value for value in given if isinstance(value, torch.Tensor)), None)
        if prompt is not None and prompt.ndim == 2 and not prompt.is_floating_point():
            _mark(marks.PROMPT, prompt.shape[1])
            if not getattr(vars(args[0]).get("config"), "is_encoder_decoder", True):
                _state.prompt_length = prompt.shape[1]
    return _end_generate


def _end_generate(result: Any) -> None:
    _state.depth -= 1
    sequences = getattr(result, "sequences", result)
    if _state.depth == 0 and _state.first_length and isinstance(sequences, torch.Tensor):
        _mark(marks.SEQUENCES, sequences.shape[0])
        # With an assistant, the first choice can be several tokens.
        given = min(_state.prompt_length or _state.first_length, _state.first_length - 1)
        _mark(marks.GENERATED, _state.last_length - given)
        thread = recorder.current_thread()
        if thread is not None:
            thread.resolve_events()


def _after_token(args: Args, kwargs: Kwargs) -> None:
    """Track the length. Every decoding method calls its stopping criteria after each token."""
    if _state.depth == 1:
        if len(args) > 1:
            input_ids = args[1]
        else:
            input_ids = kwargs["input_ids"]
        _state.last_length = input_ids.shape[-1]
        if not _state.first_length:
            _state.first_length = _state.last_length
            _mark(marks.FIRST_TOKEN)


def _begin_tokenize(moment: int, args: Args, kwargs: Kwargs) -> Ending | None:
    if kwargs.get("padding") is not None:
        padding_lines.guard.run(padding_lines.see_tokenizer, kwargs["padding"])
    if not _has_generated or _state.depth or _state.is_tokenizing:
        return None
    thread = recorder.current_thread()
    if thread is None or thread.activity != marks.OTHER:
        return None
    _state.is_tokenizing = True
    _mark(moment, line_key())
    return _end_tokenize


def _end_tokenize(result: Any) -> None:
    _state.is_tokenizing = False
    _mark(marks.TOKENIZED)


def _begin_setup(what: str, args: Args, kwargs: Kwargs) -> Ending:
    began_us = recorder.clock_ns() // 1000
    return lambda _: recorder.note(
        "setup", what=what, began_us=began_us, ended_us=recorder.clock_ns() // 1000
    )


def _hook_generation(module: Any) -> None:
    _wrap(module.GenerationMixin, "generate", _begin_generate)
    _wrap(module.StoppingCriteriaList, "__call__", _after_token)


def _hook_tokenizers(module: Any) -> None:
    for moment, names in (
        (marks.ENCODING, ("__call__", "encode", "apply_chat_template")),
        (marks.DECODING, ("decode", "batch_decode")),
    ):
        for name in names:
            _wrap(module.PreTrainedTokenizerBase, name, functools.partial(_begin_tokenize, moment))


def _hook_models(module: Any) -> None:
    model = module.PreTrainedModel
    # Wrap the function inside the classmethod, so that subclasses still bind their own class.
    model.from_pretrained = vars(model)["from_pretrained"].__func__
    try:
        _wrap(model, "from_pretrained", functools.partial(_begin_setup, "load"))
    finally:
        model.from_pretrained = classmethod(model.from_pretrained)


def _hook_downloads(module: Any) -> None:
    for name in ("http_get", "xet_get"):
        if hasattr(module, name):
            _wrap(module, name, functools.partial(_begin_setup, "download"))


def _attach(name: str, attach: Callable[[Any], None], _import_s: object) -> None:
    _guard.run(attach, sys.modules[name])


def install() -> None:
    for name, attach in (
        ("transformers.generation.utils", _hook_generation),
        ("transformers.tokenization_utils_base", _hook_tokenizers),
        ("transformers.modeling_utils", _hook_models),
        ("huggingface_hub.file_download", _hook_downloads),
    ):
        when_imported(name, functools.partial(_attach, name, attach))
