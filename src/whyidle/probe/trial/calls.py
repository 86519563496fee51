"""Leaves out calls that the user's loop makes, or keeps its copies from blocking."""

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
from whyidle.probe.trial.lifetime import pace
from whyidle.probe.trial.plan import callers_line, changes, shadow, tell


def _make_optional(owner: Any, attribute: str, name: str) -> None:
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def optional(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing() and pace.has_begun and (line := callers_line()):
            tell(name, line=line)
            if name in changes:
                return 0
        return original(*args, **kwargs)

    never_compile(optional)
    setattr(owner, attribute, optional)


def _without_anomaly_detection(original: Callable[..., None]) -> Callable[..., None]:
    def set_anomaly_enabled(enabled: bool, *args: Any, **kwargs: Any) -> None:
        if enabled and (line := frames.user_line(frames.callers())):
            tell(ANOMALY, line=shadow.plain(line))
        original(False, *args, **kwargs)

    return set_anomaly_enabled


def _without_blocking(copy: Callable[..., Any], hook: Copy) -> Callable[..., Any]:
    @functools.wraps(copy)
    def non_blocking(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) <= 2 and not kwargs.get("non_blocking") and pace.has_begun
        if is_plain and hook.source(args, kwargs) is not None and (line := callers_line()):
            tell(NON_BLOCKING, line=line)
            kwargs["non_blocking"] = True
        return copy(*args, **kwargs)

    never_compile(non_blocking)
    # copy_ fills a buffer that is used again, so leaving it to finish later is no safe change.
    return copy if isinstance(hook, CopyInto) else non_blocking


def _watch_another_backend() -> None:
    """It may have registered itself after torch was imported."""
    device = device_clock.device
    if device and device.type != "cuda" and hasattr(backend(device), "empty_cache"):
        _make_optional(backend(device), "empty_cache", EMPTY_CACHE)


def install() -> None:
    _make_optional(gc, "collect", GC_COLLECT)
    _make_optional(torch.cuda, "empty_cache", EMPTY_CACHE)
    pace.when_begun.append(_watch_another_backend)
    if ANOMALY in changes:
        vars(torch)["set_anomaly_enabled"] = _without_anomaly_detection(torch.set_anomaly_enabled)
    if NON_BLOCKING in changes:
        tensor_methods.around_copies = _without_blocking
