"""The page of `whyidle watch --web` tells how the job ended, and when it is out of date."""

import contextlib
import signal
import subprocess
import textwrap
from dataclasses import replace

import pytest
from support.browser import PHONE, assert_fits_a_phone
from support.cluster import Cluster, Playback
from support.jobs import PATIENCE_S, PRELUDE, wait_until
from support.samples import HANGS_UNTIL_GO
from support.screens import draw

from whyidle.render.live_status import render_line
from whyidle.watch import web
from whyidle.watch.run_follower import Follower
from whyidle.watch.targets import WatchedRun

JOB = """
    import os, time, whyidle
    while not os.path.exists("end"):
        with whyidle.span("forward"):
            time.sleep(0.02)
        whyidle.step()
    {then}
"""
SELECT_THE_LAST_HEADING = """() => {
    getSelection().selectAllChildren([...document.querySelectorAll("h2")].at(-1));
    scrollTo(0, document.body.scrollHeight);
}"""
TO_THE_LIMIT = "for _ in range(6000): whyidle.step()"
slow = pytest.mark.slow


@pytest.fixture
def page(browser):
    """A tab whose timers run ten times as fast, so that no test waits for them."""
    tab = browser.new_page(viewport=PHONE)
    tab.add_init_script("""
        const later = setTimeout;
        window.setTimeout = (action, ms) => later(action, ms / 10);
        const timeout = AbortSignal.timeout;
        AbortSignal.timeout = (ms) => timeout.call(AbortSignal, ms / 5);
    """)
    tab.set_default_timeout(1000 * PATIENCE_S)
    errors = []
    tab.on("pageerror", lambda error: errors.append(str(error)))
    yield tab
    tab.close()
    assert not errors


@contextlib.contextmanager
def website_with(view):
    with web.Website("127.0.0.1", 0) as website:
        website.show(view)
        website.expect_a_view_in(3600)
        try:
            yield website
        finally:
            website.shutdown()


def status_shows(page, text):
    """Wait for the text, and return all of the status, which must be in sight."""
    page.locator("#status", has_text=text).wait_for()
    top, shown = page.evaluate("""() => {
        const status = document.getElementById("status");
        return [status.getBoundingClientRect().top, status.innerText];
    }""")
    assert top == 0
    return " ".join(shown.split())


@pytest.mark.parametrize(
    ("then", "stop", "ending", "detail"),
    [
        ("raise ValueError", None, "failed after", "status 1: ValueError at train.py:7"),
        pytest.param("pass", None, "finished after", " s.", marks=slow),
        pytest.param("os.kill(os.getpid(), 9)", None, "was killed by SIGKILL", " s.", marks=slow),
        pytest.param("pass", signal.SIGTERM, "was killed by SIGTERM", " s.", marks=slow),
        pytest.param("pass", signal.SIGKILL, "was killed after", "no exit on record", marks=slow),
        pytest.param(TO_THE_LIMIT, None, "was stopped at its limit", "", marks=slow),
    ],
    ids=["error", "finished", "job_killed", "terminated", "launcher_killed", "steps"],
)
def test_the_ending_reaches_a_reader_who_is_busy_further_down(
    project, page, then, stop, ending, detail
):
    imports = "import torch" if then == TO_THE_LIMIT else ""  # Its hooks count the steps.
    project.write(imports + textwrap.dedent(JOB.format(then=then)))
    words = "run", "--out", "run", "--steps", "5000", "train.py"
    with project.start(*words, stderr=subprocess.DEVNULL) as job:
        try:
            wait_until((project.path / "run/recordings/launcher.journal").exists)
            watched = WatchedRun(project.path / "run")
            wait_until(lambda: watched.look().report["steps"]["count"] > 5)
            first = watched.look()
            with website_with(first) as website:
                page.goto(website.url)
                page.evaluate(SELECT_THE_LAST_HEADING)
                website.show(replace(first, notices=["Something new."]))
                assert status_shows(page, "Paused").startswith("train.py running")
                if stop:
                    job.send_signal(stop)
                else:
                    (project.path / "end").touch()
                job.wait()
                wait_until(lambda: watched.look().report["status"] != "running")
                website.show(watched.look())
                status = status_shows(page, f"train.py {ending}")
        finally:
            job.kill()
    assert detail in status and page.title() == status.removesuffix(".")
    assert " ".join(draw(watched.look(), 50, 24)).split()[: len(status.split())] == status.split()
    assert render_line(watched.look()).startswith(status.removesuffix("."))
    assert not page.locator("h2", has_text="Now").count()

    with page.expect_event("requestfailed"):  # The server has gone, and the report stays true.
        pass
    assert status_shows(page, ending) == status
    assert_fits_a_phone(page)


@pytest.fixture
def playback(project):
    return Playback(Cluster(2, 60), project.path / "run").advance(0.5)


def test_a_server_that_answers_but_no_longer_reads_says_so(playback, page, monkeypatch):
    view = Follower(playback.folder).look()
    with website_with(view) as website:
        page.goto(website.url)
        assert "99% busy" in page.locator(".usage").inner_text()
        website.expect_a_view_in(-web.OVERDUE_AFTER_S)
        assert "whyidle watch has read nothing for" in status_shows(page, "out of date")
        assert not page.locator(".usage").count()

        view.report["verdict"].update(kind="HANG", severity="critical")
        website.show(view)
        website.expect_a_view_in(3600)
        assert "out of date" not in status_shows(page, "train.py is stuck")
        assert draw(view, 80, 24)[0].startswith("train.py  is stuck")

        website.token = "that of a new watch"
        assert "Use the URL that whyidle printed" in status_shows(page, "out of date")
    status_shows(page, "whyidle watch does not answer")
    assert page.title().startswith("Out of date: train.py")


@slow
def test_a_server_that_is_stopped_and_comes_back(project, playback, page):
    with project.serving("run", "--interval", "0.2") as (watch, url):
        wait_until(lambda: page.goto(url).ok)
        watch.send_signal(signal.SIGSTOP)
        try:
            assert "out of date, from" in status_shows(page, "whyidle watch does not answer")
        finally:
            watch.send_signal(signal.SIGCONT)
        playback.advance(1)
        assert "out of date" not in status_shows(page, "train.py finished after")


@slow
def test_a_real_job_that_hangs_and_then_goes_on(project, page):
    project.write(PRELUDE, HANGS_UNTIL_GO)
    words = "run", "--out", "run", "--hang-after", "1", "train.py"
    with project.start(*words, stderr=subprocess.DEVNULL):
        try:
            wait_until((project.path / "run/recordings/launcher.journal").exists)
            with project.serving("run") as (_, url):
                wait_until(lambda: page.goto(url).ok)
                assert "step 31" in status_shows(page, "train.py is stuck")
                assert "No progress" in page.locator("h1").inner_text()
                (project.path / "go").touch()
                status_shows(page, "train.py finished after")
        finally:
            (project.path / "go").touch()
