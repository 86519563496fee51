"""An error that a library wraps in its own, as a pipeline's stage does, keeps its type and line."""

import traceback

import pytest

from whyidle.probe import exit_handlers
from whyidle.probe.hooks import supervisors
from whyidle.probe.stacks import frames

WRAPS = """
def stage(forward):
    try:
        forward()
    except Exception as error:
        raise RuntimeError("the stage failed") from error
"""


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [("/a_library.py", ("ValueError", "/model.py:1")), ("/own.py", ("RuntimeError", "/own.py:6"))],
)
def test_only_a_library_s_wrapper_is_looked_through(monkeypatch, wrapper, expected):
    monkeypatch.setattr(frames, "library_of", {"/a_library.py": "a_library"}.get)
    names = {}
    exec(compile(WRAPS, wrapper, "exec"), names)
    exec(compile("def forward(): raise ValueError", "/model.py", "exec"), names)
    with pytest.raises(RuntimeError) as raised:
        names["stage"](names["forward"])
    assert exit_handlers._describe(raised.value) == expected

    notes = []
    monkeypatch.setattr(type(supervisors.recorder), "flush", lambda self: None)
    monkeypatch.setattr(
        type(supervisors.recorder), "note", lambda self, kind, **fields: notes.append(fields)
    )
    supervisors._note_failure(1, 1, "".join(traceback.format_exception(raised.value)))
    assert (notes[0]["error"], notes[0]["where"]) == expected
