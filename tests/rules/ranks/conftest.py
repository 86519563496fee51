import pytest

from whyidle.pipeline import report_on
from whyidle.render.style import Style
from whyidle.render.text import render_text


@pytest.fixture
def report_of(tmp_path_factory):
    """Write a made-up job's journals, and return its report, which must fit one screen."""

    def write_and_read(job):
        folder = tmp_path_factory.mktemp("run")
        job.write(lambda node: folder)
        report = report_on(folder)
        lines = render_text(report, Style()).splitlines()
        assert len(lines) <= 23 and max(map(len, lines)) <= 80
        return report

    return write_and_read
