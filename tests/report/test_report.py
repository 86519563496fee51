"""`whyidle report`, the text on the screen, and journals that are not whole."""

import json
import pickle
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import ROOT, VIRTUAL_TIME, Project

import whyidle
from whyidle import journal
from whyidle.pipeline import report_on
from whyidle.readers.run.blocks import read_journal

STEPS = 30


@pytest.fixture(scope="module")
def finished(tmp_path_factory, nvml):
    """A run with as much to say as a run can have, written in many blocks."""
    project = Project(tmp_path_factory.mktemp("finished"))
    source = f"""
        import whyidle
        from support import simulator
        simulator.stream.clock.now = lambda: now_ms / 1000
        simulator.stream.clock.sleep = lambda seconds: spend(max(seconds, 0) * 1000)
        model = Costs(10, 20).to("sim")
        optimizer = Update(model, 5)
        simulator.stream.copy_s = 0.06
        for x in slow_batches({STEPS}, 70):
            model(x.to("sim")).sum().backward()
            optimizer.step()
            with whyidle.span("\\x1b[2J\\n[red]née"):
                spend(100)
            recorder.flush()
            time.sleep(0.03)
    """
    project.train(VIRTUAL_TIME, source, env={**nvml, "NVML_UTIL": "0,10"})
    return project


@pytest.fixture
def copy(finished, tmp_path):
    shutil.copytree(finished.path / "run" / journal.FOLDER, tmp_path / "run" / journal.FOLDER)
    return tmp_path / "run"


def job_journal(run):
    return next(file for file in run.glob("*/*.journal") if file.name != journal.LAUNCHER)


def test_the_report_is_rebuilt_from_the_recordings_alone(finished, copy):
    assert json.loads(finished.whyidle("report", copy, "--json").stdout) == finished.summary()
    text = (finished.path / "run/final_summary.txt").read_text()
    assert finished.whyidle("report", copy).stdout == text
    assert text in finished.result.stderr


def test_the_report_fits_one_screen(finished):
    lines = finished.result.stderr.strip().splitlines()
    assert len(finished.summary()["findings"]) >= 3
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80


def test_users_text_stays_text(finished):
    assert '"\\x1b[2J\\n[red]née"' in finished.result.stderr
    assert "\x1b" not in finished.result.stderr
    ascii_only = finished.whyidle("report", "run", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "###" in ascii_only
    assert "n\\xe9e" in ascii_only


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_summary_reads_the_same_however_it_was_saved(finished, tmp_path, encoding):
    text = (finished.path / "run/final_summary.json").read_text()
    (tmp_path / "saved.txt").write_text(text, encoding=encoding, newline="\r\n")
    assert whyidle.load(tmp_path / "saved.txt") == finished.summary()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"\x89PNG\xff", "neither a summary, a profiler trace nor"),
        (b"[" * 100_000, "nested over the limit"),
        (b'{"traceEvents": []}', "none of the PyTorch profiler's events"),
        (b'{"schema_version": 1, "verdict": 3}', "damaged"),
        (b'{"schema_version": 2, "verdict": {}}', "newer whyidle"),
    ],
    ids=range(7),
)
def test_unreadable_input_gets_one_line(project, content, cause):
    if content is not None:
        (project.path / "input").write_bytes(content)
    result = project.whyidle("report", "input")
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("whyidle: input: ")
    assert cause in line


def test_a_newer_journal_is_refused(copy):
    job_journal(copy).write_bytes(journal.note("header", version=journal.VERSION + 1))
    with pytest.raises(ValueError, match="newer whyidle"):
        whyidle.load(copy)


def reporter(run):
    """Return a function that reports on the run, given the bytes of its job's journal.

    Most edits leave the same blocks as the last one did, and those get the same report.
    """
    file, reports = job_journal(run), {}

    def report_given(data):
        file.write_bytes(data)
        blocks = pickle.dumps(read_journal(file))
        if blocks not in reports:
            reports[blocks] = report_on(run)
        return reports[blocks]

    return report_given


def test_a_journal_cut_anywhere_gives_what_came_before(copy):
    report_given = reporter(copy)
    data, counts = job_journal(copy).read_bytes(), []
    for length in [*range(0, len(data), 13), len(data)]:
        summary = report_given(data[:length])
        counts.append(summary["steps"]["count"])
        assert "damaged" not in str(summary["not_measured"])
    assert counts == sorted(counts)
    assert set(counts) >= set(range(1, STEPS + 1))


def test_damage_anywhere_costs_only_its_own_block(finished, copy):
    report_given = reporter(copy)
    data = job_journal(copy).read_bytes()
    true_ms = finished.summary()["steps"]["time_ms"]["median"]
    for position in range(0, len(data) - 200, 37):
        flipped = bytes([data[position] ^ 0xFF])
        summary = report_given(data[:position] + flipped + data[position + 1 :])
        assert summary["steps"]["count"] >= STEPS - 1
        assert summary["steps"]["time_ms"]["median"] == pytest.approx(true_ms, rel=1e-3)
        assert "damaged" in str(summary["not_measured"])


mark_rows = st.lists(
    st.tuples(st.integers(0, 2**60), st.integers(0, 2**16 - 1), *[st.integers(0, 2**31 - 1)] * 2),
    min_size=1,
    max_size=20,
)


@given(st.lists(mark_rows, min_size=1, max_size=4))
def test_marks_survive_the_journal(tmp_path_factory, batches):
    path = tmp_path_factory.mktemp("journal") / "marks.journal"
    writer, rows = journal.Writer(str(path)), []
    for batch in batches:
        cells = [cell for row in batch for cell in row]
        writer.append(journal.table(journal.MARKS, 1, len(rows), cells))
        rows += batch
    (read,) = (lane.timeline for lane in read_journal(path).threads())
    assert list(zip(read.host_us, read.code, read.key, read.size, strict=True)) == rows


@pytest.mark.cold
def test_markdown_keeps_the_users_text_as_text(project):
    from markdown_it import MarkdownIt

    summary = json.loads((ROOT / "tests/recorded/format-1/final_summary.json").read_text())
    summary["job"]["name"] = "```.py"
    summary["findings"][0]["evidence"] = "<img src=x> @team [a](b) __init__ _a_b_\n# heading"
    (project.path / "summary.json").write_text(json.dumps(summary))
    html = MarkdownIt().render(project.whyidle("report", "summary.json", "--markdown").stdout)
    assert "&lt;img src=x&gt; @team [a](b) __init__ _a_b_" in html and "<h1" not in html
    assert html.count("<pre>") == 1 and "Step time in ms" in html.partition("<pre>")[2]
