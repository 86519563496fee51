"""A trial's changes as a diff of the user's files. Nothing here writes to them."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from typing import Any

from whyidle import changes as vocabulary
from whyidle.changes import ANOMALY, NON_BLOCKING, Changes, described, statements
from whyidle.tune.source_edits import Source
from whyidle.tune.trial import Measured

_POSITIONS = {"num_workers": 5, "pin_memory": 7}  # Among a DataLoader's arguments.
_TRAINS = ("fit", "train")
_TRAINER_OPTIONS = ("TrainingArguments", "SFTConfig")


class _Files:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def at(self, where: str) -> tuple[Source, int]:
        path, _, line = where.rpartition(":")
        if path not in self.sources:
            # No patch reaches outside the working directory.
            self.sources[path] = Source(os.devnull if os.path.isabs(_short(path)) else path)
        return self.sources[path], int(line)


def edits_for(trial: Measured, loader_line: str | None) -> tuple[str, list[str], list[str]]:
    """The diff, in words each change that the source did not lend itself to, and warnings."""
    files, changes, by_hand = _Files(), trial.changes, []
    options = {name: changes[name] for name in vocabulary.LOADER_OPTIONS if name in changes}
    if options and loader_line and not _edit_the_loader(*files.at(loader_line), options):
        by_hand.append(f"Set {described(options)} on the loader made at {_short(loader_line)}.")
    for name in (NON_BLOCKING, *vocabulary.CALLS):
        for where in dict.fromkeys(fact["line"] for fact in trial.told(name) if name in changes):
            edit = _unblock if name == NON_BLOCKING else _remove_the_call
            if not edit(*files.at(where), name):
                verb = "Pass non_blocking=True" if name == NON_BLOCKING else f"Leave out {name}"
                by_hand.append(f"{verb} at {_short(where)}.")
    by_hand += _before_the_loop(files, trial)
    diff = "".join(source.diff(_short(path)) for path, source in files.sources.items())
    warnings = [
        f"With the diff, {ast.unparse(node)} has no effect at {_short(path)}:{node.lineno}. You "
        "may prefer to give it the new value."
        for path, source in files.sources.items()
        for node in source.overridden
    ]
    return diff, by_hand, sorted(warnings)


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _edit_the_loader(source: Source, line: int, options: Changes) -> bool:
    calls, prefix = [c for c in source.nodes(ast.Call, line) if _name_of(c) == "DataLoader"], ""
    if not calls:  # Hugging Face's Trainer builds its own.
        calls = [c for c in source.nodes(ast.Call) if _name_of(c).endswith(_TRAINER_OPTIONS)]
        prefix = "dataloader_"
    if len(calls) != 1:
        return False
    values: dict[str, object] = dict(options)
    if options.get("num_workers") == 0:
        given = {keyword.arg for keyword in calls[0].keywords}
        for name, value in vocabulary.WORKER_OPTIONS.items():
            may_be_unpacked = None in given and (not prefix or name in vocabulary.LOADER_OPTIONS)
            values |= {name: value} if prefix + name in given or may_be_unpacked else {}
    for name, position in _POSITIONS.items():
        if name in values and position < len(calls[0].args) and not prefix:
            source.set_value(calls[0].args[position], values.pop(name))
    source.set_keywords(calls[0], {prefix + name: value for name, value in values.items()})
    return True


def _unblock(source: Source, line: int, _name: str) -> bool:
    # A copy to the host that does not block would be read before it is done.
    copies = [
        call
        for call in source.nodes(ast.Call, line)
        if _name_of(call) in ("to", "cuda", "xpu")
        and len(call.args) <= 1
        and not any("cpu" in ast.unparse(arg) for arg in (*call.args, *call.keywords))
    ]
    for call in copies:
        source.set_keywords(call, {NON_BLOCKING: True})
    return bool(copies)


def _remove_the_call(source: Source, line: int, name: str) -> bool:
    """Only a statement that does nothing else."""
    calls, found = source.nodes(ast.Call, line), source.nodes(ast.Expr, line)
    if len(calls) != 1 or len(found) != 1 or found[0].value is not calls[0]:
        return False
    if name == ANOMALY and "anomaly" not in _name_of(calls[0]):
        return False
    source.remove(found[0])
    return True


def _before_the_loop(files: _Files, trial: Measured) -> Iterator[str]:
    for fact, table in (("loop", vocabulary.SWITCHES), ("model", vocabulary.ON_THE_MODEL)):
        told: dict[str, Any] = next(iter(trial.told(fact)), {"lines": []})
        device = told.get("device", "")
        if not (lines := statements(table, trial.changes, model="model", device=device)):
            continue
        source, loop, name = next(_loops(files, told["lines"]), (None, None, None))
        # A model that the loop makes anew is not there before it.
        if source and loop and (fact == "loop" or (name and not source.assigns(loop, name))):
            lines = statements(table, trial.changes, model=name or "", device=device)
            source.insert_before(loop, lines)
        else:
            yield f"Run {'; '.join(lines)} before the loop."


def _loops(files: _Files, lines: list[list[str]]) -> Iterator[tuple[Source, ast.stmt, str | None]]:
    """Outermost first, so that what goes before one runs once. A trainer's call is a loop too."""
    for where, name in reversed(lines):
        source, line = files.at(where)
        methods = (c for c in source.nodes(ast.Call, line) if isinstance(c.func, ast.Attribute))
        kinds: tuple[type[ast.stmt], ...] = (ast.For, ast.While)
        kinds += (ast.Expr, ast.Assign) if any(_name_of(c) in _TRAINS for c in methods) else ()
        if statement := source.outermost(kinds, line):
            yield source, statement, name
