"""Skips calls that the user's loop makes, or makes its copies to the device non-blocking."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from whyidle.changes import ANOMALY, EMPTY_CACHE, GC_COLLECT, NON_BLOCKING
from whyidle.probe.device_clock import backend, device_clock
from whyidle.probe.hooks import tensor_methods
from whyidle.probe.hooks.copies import Copy, CopyInto
from whyidle.probe.hooks.wrap import is_tracing, never_compile
from whyidle.probe.stacks import frames
from whyidle.probe.trial.plan import callers_line, changes, log_event, overlay
from whyidle.probe.trial.start_and_stop import training_loop


def _make_skippable(owner: Any, attribute: str, change: str) -> None:
    """Log each line of the user's loop that makes this call, and skip it if the plan says so."""
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def skippable(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing() and training_loop.has_begun:
            line = callers_line()
            if line:
                log_event(change, line=line)
                if change in changes:
                    return 0
        return original(*args, **kwargs)

    never_compile(skippable)
    setattr(owner, attribute, skippable)


def _without_anomaly_detection(original: Callable[..., None]) -> Callable[..., None]:
    def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
        if enabled:
            line = frames.user_line(frames.callers())
            if line:
                log_event(ANOMALY, line=overlay.canonical_path(line))
        original(False, *args, **kwargs)

    return set_anomaly_enabled


def _make_non_blocking(copy: Callable[..., Any], hook: Copy) -> Callable[..., Any]:
    @functools.wraps(copy)
    def non_blocking(*args: Any, **kwargs: Any) -> Any:
        is_blocking = len(args) <= 2 and not kwargs.get("non_blocking")
        if is_blocking and training_loop.has_begun and hook.source(args, kwargs) is not None:
            line = callers_line()
            if line:
                log_event(NON_BLOCKING, line=line)
                kwargs["non_blocking"] = True
        return copy(*args, **kwargs)

    never_compile(non_blocking)
    # copy_ fills a buffer that is used again, so it is not safe to let it finish later.
    if isinstance(hook, CopyInto):
        return copy
    return non_blocking


def _hook_other_backend() -> None:
    """Hook `empty_cache` of a backend other than CUDA, which may register after torch's import."""
    device = device_clock.device
    if device and device.type != "cuda" and hasattr(backend(device), "empty_cache"):
        _make_skippable(backend(device), "empty_cache", EMPTY_CACHE)


def install() -> None:
    _make_skippable(gc, "collect", GC_COLLECT)
    _make_skippable(torch.cuda, "empty_cache", EMPTY_CACHE)
    training_loop.start_callbacks.append(_hook_other_backend)
    if ANOMALY in changes:
        vars(torch)["set_anomaly_enabled"] = _without_anomaly_detection(torch.set_anomaly_enabled)
    if NON_BLOCKING in changes:
        tensor_methods.around_copies = _make_non_blocking
