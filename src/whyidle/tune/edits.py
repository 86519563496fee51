"""A trial's changes as a diff of the user's files. Nothing here writes to them."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from typing import Any

from whyidle import changes as vocabulary
from whyidle.changes import ANOMALY, NON_BLOCKING, Changes, described, statements
from whyidle.tune.measure import Measured
from whyidle.tune.source import Source

_POSITIONS = {"num_workers": 5, "pin_memory": 7}  # Among a DataLoader's arguments.
_TRAINER_OPTIONS = ("TrainingArguments", "SFTConfig")


class _Files:
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def at(self, where: str) -> tuple[Source, int]:
        path, _, line = where.rpartition(":")
        if path not in self.sources:
            self.sources[path] = Source(path)
        return self.sources[path], int(line)


def edits_for(trial: Measured, loader_line: str | None) -> tuple[str, list[str]]:
    """The diff, and in words each change that the source did not lend itself to."""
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
    return diff, by_hand


def _short(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _edit_the_loader(source: Source, line: int, options: Changes) -> bool:
    loaders = [call for call in source.nodes(ast.Call, line) if _name_of(call) == "DataLoader"]
    if len(loaders) == 1:
        (call,) = loaders
        values: dict[str, object] = dict(options)
        if options.get("num_workers") == 0:
            given = {keyword.arg for keyword in call.keywords}
            refused = vocabulary.WORKER_OPTIONS.items()
            values |= {name: value for name, value in refused if given & {name, None}}
        for name, position in _POSITIONS.items():
            if name in values and position < len(call.args):
                source.replace(call.args[position], repr(values.pop(name)))
        source.set_keywords(call, values)
        return True
    # Hugging Face's Trainer builds its own.
    calls = [call for call in source.nodes(ast.Call) if _name_of(call).endswith(_TRAINER_OPTIONS)]
    if not loaders and len(calls) == 1:
        source.set_keywords(calls[0], {f"dataloader_{name}": v for name, v in options.items()})
    return not loaders and len(calls) == 1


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
    calls = [(its, its.value) for its in source.nodes(ast.Expr, line)]
    found = [
        statement
        for statement, call in calls
        if isinstance(call, ast.Call)
        and ("anomaly" in _name_of(call) if name == ANOMALY else len(calls) == 1)
        and (name == ANOMALY or not any(isinstance(arg, ast.Call) for arg in call.args))
    ]
    if len(found) == 1:
        source.remove(found[0])
    return len(found) == 1


def _before_the_loop(files: _Files, trial: Measured) -> Iterator[str]:
    for fact, table in (("loop", vocabulary.SWITCHES), ("model", vocabulary.ON_THE_MODEL)):
        told: dict[str, Any] = next(iter(trial.told(fact)), {"lines": []})
        device = told.get("device", "")
        if not statements(table, trial.changes, model="", device=device):
            continue
        place = _loop_of(files, [its for its in told["lines"] if its[1] or fact == "loop"])
        name = place[2] if place else "model"
        lines = statements(table, trial.changes, model=name, device=device)
        if place:
            place[0].insert_before(place[1], lines)
        else:
            yield f"Run {'; '.join(lines)} before the loop."


def _loop_of(files: _Files, lines: list[list[str]]) -> tuple[Source, ast.stmt, str] | None:
    """In the outermost frame that is in a loop, or else at the call of a trainer."""
    for kinds in ((ast.For, ast.While), (ast.Expr, ast.Assign)):
        for where, name in reversed(lines) if ast.For in kinds else lines:
            source, line = files.at(where)
            if statement := source.outermost(kinds, line):
                # A model that the loop makes anew is not there before it.
                is_made_there = name and source.assigns(statement, name)
                return None if is_made_there else (source, statement, name)
    return None
