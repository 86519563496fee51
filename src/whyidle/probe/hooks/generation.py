"""Hugging Face's generate(), its tokenizers, and the loading of its models."""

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
from whyidle.probe.recorder import recorder

_guard = Guard("generate()")

Ending = Callable[[Any], None]  # Is given the call's result.


class _Thread(threading.local):
    depth = 0  # An assistant model generates within its master's call.
    is_tokenizing = False
    first_length = last_length = 0  # Of the sequences, when a token had been chosen.


_thread = _Thread()
_has_generated = False  # Until then, tokenizing is the preparation of a data set.


def _mark(moment: int, size: int = 0) -> None:
    if (lane := recorder.lane()) is not None:
        lane.mark(marks.TICK, 0, moment, size)


def _around(owner: Any, name: str, begin: Callable[[Args, Kwargs], Ending | None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def whyidle_watched(*args: Any, **kwargs: Any) -> Any:
        end = None if is_tracing() else _guard.run(begin, args, kwargs)
        result = RAISED
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if end is not None:
                _guard.run(end, result)

    never_compile(whyidle_watched)
    setattr(owner, name, whyidle_watched)


def _generating(args: Args, kwargs: Kwargs) -> Ending:
    global _has_generated
    _has_generated = True
    _thread.depth += 1
    if _thread.depth == 1:
        _thread.first_length = 0
        _mark(marks.GENERATING, line_key())
        given = (*args[1:2], kwargs.get("inputs"), kwargs.get("input_ids"))
        prompt = next((its for its in given if isinstance(its, torch.Tensor)), None)
        if prompt is not None and prompt.ndim == 2 and not prompt.is_floating_point():
            _mark(marks.PROMPT, prompt.shape[1])
    return _generated


def _generated(result: Any) -> None:
    _thread.depth -= 1
    sequences = getattr(result, "sequences", result)
    if _thread.depth == 0 and _thread.first_length and isinstance(sequences, torch.Tensor):
        _mark(marks.SEQUENCES, sequences.shape[0])
        _mark(marks.GENERATED, _thread.last_length - _thread.first_length + 1)
        if (lane := recorder.lane()) is not None:
            lane.resolve_events()


def _choosing(args: Args, kwargs: Kwargs) -> None:
    """Every way of decoding asks its stopping criteria once it has chosen a token."""
    if _thread.depth == 1:
        _thread.last_length = (args[1] if len(args) > 1 else kwargs["input_ids"]).shape[-1]
        if not _thread.first_length:
            _thread.first_length = _thread.last_length
            _mark(marks.FIRST_TOKEN)


def _tokenizing(moment: int, args: Args, kwargs: Kwargs) -> Ending | None:
    if not _has_generated or _thread.depth or _thread.is_tokenizing:
        return None
    lane = recorder.lane()
    if lane is None or lane.activity != marks.OTHER:
        return None
    _thread.is_tokenizing = True
    _mark(moment, line_key())
    return _tokenized


def _tokenized(result: Any) -> None:
    _thread.is_tokenizing = False
    _mark(marks.TOKENIZED)


def _setting_up(what: str, args: Args, kwargs: Kwargs) -> Ending:
    began_us = recorder.clock_ns() // 1000
    return lambda _: recorder.note(
        "setup", what=what, began_us=began_us, ended_us=recorder.clock_ns() // 1000
    )


def _in_generation(module: Any) -> None:
    _around(module.GenerationMixin, "generate", _generating)
    _around(module.StoppingCriteriaList, "__call__", _choosing)


def _in_tokenizers(module: Any) -> None:
    for moment, names in (
        (marks.ENCODING, ("__call__", "encode", "apply_chat_template")),
        (marks.DECODING, ("decode", "batch_decode")),
    ):
        for name in names:
            _around(module.PreTrainedTokenizerBase, name, functools.partial(_tokenizing, moment))


def _in_models(module: Any) -> None:
    model = module.PreTrainedModel
    model.from_pretrained = vars(model)["from_pretrained"].__func__
    try:
        _around(model, "from_pretrained", functools.partial(_setting_up, "load"))
    finally:
        model.from_pretrained = classmethod(model.from_pretrained)


def _in_downloads(module: Any) -> None:
    for name in filter(functools.partial(hasattr, module), ("http_get", "xet_get")):
        _around(module, name, functools.partial(_setting_up, "download"))


def _attach(name: str, attach: Callable[[Any], None], _import_s: object) -> None:
    _guard.run(attach, sys.modules[name])


def install() -> None:
    for name, attach in (
        ("transformers.generation.utils", _in_generation),
        ("transformers.tokenization_utils_base", _in_tokenizers),
        ("transformers.modeling_utils", _in_models),
        ("huggingface_hub.file_download", _in_downloads),
    ):
        when_imported(name, functools.partial(_attach, name, attach))
