"""Whatever order a job does things in, and wherever its recording stops, there is a report."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.jobs import ROOT, phases

from whyidle.analysis import arrays
from whyidle.journal import marks
from whyidle.model.process import Collective, Loader, Process, Worker
from whyidle.model.run import Run
from whyidle.model.stack import Frame
from whyidle.model.timeline import DeviceMarks, Fetches, Samples, Timeline
from whyidle.pipeline import diagnose_run, report_on
from whyidle.readers.run import tables
from whyidle.render.machine_readable import render_json
from whyidle.render.style import Style
from whyidle.render.text import render_text

ACTIVITIES = range(marks.INPUT, marks.CLIP + 1)
SUBJECTS = [*ACTIVITIES, marks.WAIT, marks.SYNC, marks.STEP, marks.SPAN, marks.BREAK, marks.INSTANT]
SUBJECTS += [marks.COLLECTIVE] * 2

LOOP = Frame("<module>", file="a.py", line=3, uses=frozenset({"[]"}), feeds=frozenset({3}))
HELPER = Frame("helper", file="a.py", line=9, function_uses=frozenset({"print"}))
STACKS = {
    1: (LOOP,),
    2: (HELPER, Frame("save", "torch.serialization")),
    3: (Frame(marks.FETCH_BOUNDARY, "whyidle"), HELPER),
    4: (HELPER, Frame(marks.CALL_BOUNDARY, "whyidle"), HELPER),
}

# A subject, its flags, a key, and how long it takes.
call = st.tuples(
    st.sampled_from(SUBJECTS),
    st.integers(0, 127).map(lambda bits: bits * marks.RAISED),
    st.integers(1, 3),
    st.sampled_from([0, 3, 1000, 50_000]),
)
calls = st.lists(st.tuples(call, st.lists(st.tuples(call, st.just([])), max_size=2)), max_size=6)


def rows_of(calls, outer=marks.OTHER):
    for (subject, flags, key, time_us), inner in calls:
        activity = subject if subject in ACTIVITIES else outer
        code = subject << marks.SUBJECT_SHIFT | flags
        yield time_us, activity | code & ~marks.RAISED, key, 4
        yield from rows_of(inner, activity)
        yield time_us, outer | code | marks.END, key, 4


@settings(max_examples=400)
@given(calls, calls, st.integers(1, 12), st.integers(0, 5), st.booleans(), st.booleans())
def test_time_is_conserved(before, turn, turns, lost, on_device, has_ranks):
    rows = list(rows_of(before + turn * turns))
    columns = np.array(rows[: max(len(rows) - lost, 0)], dtype=np.int64).reshape(-1, 4).T
    host_us, stamped = np.cumsum(columns[0]), np.arange(len(columns[0]))[1:-1]
    stamps = (
        DeviceMarks(stamped, host_us[stamped] * 2, stamped * 0)
        if on_device and len(stamped)
        else None
    )
    at = np.arange(len(host_us))
    samples = Samples(host_us + 1, at, at % 5, at % 4, columns[0] + 1, at % 3 * 500, STACKS)
    fetches = Fetches(host_us, at, at % 3, *[columns[0] // part for part in (2, 3, 9, 4, 5, 7)])
    timelines = [
        Timeline(host_us, columns[1].astype(np.uint16), *columns[2:], stamps, samples, fetches)
    ]
    process = Process(1, "node", 0.0, 0.0, span_names={1: "validation"}, model_calls=[LOOP])
    process.loaders = {2: Loader("a.py:1", 0, False), 3: Loader("a.py:2", 2, False)}
    process.workers = {3: [Worker(fetches, samples, None), None]}
    process.timelines = [timeline for timeline in timelines if len(timeline)]

    processes = [process]
    if has_ranks:
        process.rank, process.world_size = 0, 2
        process.collectives = {
            1: Collective(marks.DDP_GRADIENTS, None),
            2: Collective("wait", None),
        }
        # The other rank works a little faster, and waits a little longer.
        waits = columns[1] >> marks.SUBJECT_SHIFT & marks.ACTIVITY_MASK == marks.COLLECTIVE
        other_us = np.cumsum(
            np.where(np.roll(waits, 1), columns[0] * 1.2, columns[0] * 0.9)
        ).astype(int)
        others = [replace(timeline, host_us=other_us) for timeline in process.timelines]
        processes.append(replace(process, pid=2, rank=1, timelines=others))

    report = diagnose_run(Run(processes=processes)).report
    assert render_json(report)
    assert max(map(len, render_text(report, Style()).splitlines())) <= 80
    assert all((found["speedup"] or 1) >= 1 for found in report["findings"])
    assert all(time_ms >= 0 for time_ms in phases(report).values())
    assert sum(phases(report).values()) == pytest.approx(report["steps"]["time_ms"]["mean"] or 0)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=12))
def test_looking_backwards_and_forwards(rows):
    where, value = np.array(rows, dtype=bool).reshape(-1, 2).T
    seen = [[its for is_at, its in rows[: i + 1] if is_at] for i in range(len(rows))]
    ahead = [[its for is_at, its in rows[i + 1 :] if is_at] for i in range(len(rows))]
    assert arrays.latest(where, value).tolist() == [any(its[-1:]) for its in seen]
    assert arrays.upcoming(where, value).tolist() == [any(its[:1]) for its in ahead]


def test_working_in_pieces_changes_nothing(monkeypatch):
    whole = report_on(ROOT / "tests/recorded/format-1")
    assert whole["steps"]["clock"] == "device"
    monkeypatch.setattr(arrays, "PIECE", 3)
    monkeypatch.setattr(tables.batches, "__defaults__", (1,))
    assert report_on(ROOT / "tests/recorded/format-1") == whole
