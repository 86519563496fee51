"""Each kind of page shows every figure that the terminal does, and fits a phone."""

import re
from html import unescape

import pytest
from support import samples
from support.browser import DESKTOP, assert_fits_a_phone
from support.cluster import Cluster, Playback
from support.jobs import PRELUDE, ROOT
from support.screens import draw

from whyidle.cli import main
from whyidle.model.charts import Charts
from whyidle.pipeline import diagnose_paths
from whyidle.render.html.pages import render_html, render_live_html
from whyidle.render.markdown import render_markdown
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.watch.run_follower import Follower

UNITS = r"%|x|(?:us|ms|s|min|h|[MG]iB|[MG]B/s|W|C|MHz|[kMGTP]?FLOP(?:/s)?)"
FIGURE = re.compile(rf"(?<![\w.])(\d(?:[\d,.]*\d)?)(?: ?({UNITS}))?(?![\w%])")
BAR_ROW = re.compile(r"^  ([a-z0-9 ]+?) +([\d,.]+ m?s) +(\d+%)", re.MULTILINE)


def one_line(text):
    return " ".join(text.split())


def missing_figures(terminal, page):
    """Return the terminal's numbers that the page lacks, or gives in another unit."""
    shown = set(FIGURE.findall(one_line(page)))
    shown |= {(number, "") for number, _ in shown}
    return [figure for figure in FIGURE.findall(one_line(terminal)) if figure not in shown]


def text_of(html):
    body = re.sub(r"<(head|script)\b.*?</\1>", "", html, flags=re.DOTALL)
    return one_line(unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?code>", "", body))))


@pytest.fixture(params=["parsed", pytest.param("in_chromium", marks=pytest.mark.slow)])
def read(request, tmp_path):
    """A function that returns a page's text. In Chromium, the page must also fit a phone."""
    if request.param == "parsed":
        yield text_of
        return
    tab = request.getfixturevalue("browser").new_page(viewport=DESKTOP)

    def read_page(html):
        (tmp_path / "page.html").write_text(html)
        tab.goto((tmp_path / "page.html").as_uri())
        text = one_line(tab.locator("body").inner_text())
        assert_fits_a_phone(tab)
        return text

    yield read_page
    tab.close()


def assert_agreement(diagnosis, read):
    """Return the page's text."""
    page = read(render_html(diagnosis.report, diagnosis.charts()))
    # Without its findings, the screen has room for the lines that it drops otherwise.
    for with_findings in (True, False):
        terminal = render_text(diagnosis.report, Style(), with_findings)
        terminal = re.sub(
            r"page\s+have\s+\d+|ms a token|ms, by", "", terminal
        )  # These are no figures.
        assert missing_figures(terminal, page) == []
        assert [row for row in BAR_ROW.findall(terminal) if " ".join(row) not in page] == []
    assert "`" not in page and "None" not in page.split()
    return page


# What each sample was made to hold, beside the label that a reader needs.
EXPECTED = {
    samples.run: ["48.4 samples/s", "20 steps (1 warm-up), device clock", "82.9 ms p99 step"],
    samples.failed_run: ["with exit status 1: ValueError at train.py:31"],
    samples.hang: ["HANG on rank 1", "Also found, below: RESIDUAL-HEAVY"],
    samples.dumps: ["critical all_reduce was unfinished"],
    samples.ranks: ["rank 19 node2 blamed", "Of 20 ranks"],
    samples.mesh: ["tp 4 4.0 128 MiB 60.0 ms"],
    samples.model: ["blocks.*.attn 55%", "parameters 0.50 GiB"],
    samples.trace: ["A100, GPU 0.", "ampere_s16816gemm 54% 108 ms", "4 to the GPU, pageable"],
    samples.traced_ranks: ["A100, GPU 0 of rank 2.", "20% exposed communication"],
    samples.server_metrics: [
        "116 requests 11,716 tokens generated",
        "20 mean prompt tokens 101 mean answer tokens",
        "Mean time in a request queue 2,000 ms 66%",
    ],
}


@pytest.mark.parametrize("sample", samples.KINDS, ids=lambda sample: sample.__name__)
def test_a_report(sample, read, tmp_path):
    page = assert_agreement(sample(tmp_path), read)
    assert [text for text in EXPECTED.get(sample, ()) if text not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("read", ["in_chromium"], indirect=True)
@pytest.mark.parametrize(
    ("script", "text"),
    [(samples.OUT_OF_MEMORY, "OutOfMemoryError"), (samples.GENERATION, "99 tokens generated")],
    ids=["out_of_memory", "generation"],
)
def test_a_real_job(project, read, script, text):
    project.write(PRELUDE, script)
    project.whyidle("run", "--out", "run", "train.py")
    assert text in assert_agreement(diagnose_paths(project.path / "run"), read)


def test_a_live_view(read, tmp_path):
    cluster = Cluster(4, steps=60)
    cluster.ms["input"][2] += 60
    view = Follower(Playback(cluster, tmp_path / "run").advance(0.5).folder).look()
    page = read(render_live_html(view))
    assert missing_figures("\n".join(draw(view, 150, 60)).replace(" ms", ""), page) == []
    assert "GPU 3 99% busy 600 W, 1980 MHz, H100" in page


def test_every_form_of_a_comparison_names_its_runs(read, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, run in {"<b>old": "format-1", "new": "format-1-causes"}.items():
        (tmp_path / name).symlink_to(ROOT / "tests/recorded" / run)
    main(["compare", "<b>old", "new", "--html", "comparison.html"])
    terminal = capsys.readouterr().out
    html = (tmp_path / "comparison.html").read_text()
    page = read(html.replace("INPUT-BOUND", "COMMUNICATION-BOUND"))  # The longest word.
    assert "Before: <b>old (train.py)\nAfter:  new (train.py)\n" in terminal
    assert "Before <b>old (train.py) After new (train.py)" in page
    assert missing_figures(terminal, page) == []
    main(["compare", "<b>old", "new", "--markdown"])
    assert "- **Before:** &#60;b&#62;old (train.py)\n- **After:** new" in capsys.readouterr().out


def test_backticks_become_code_and_what_they_hold_stays_text(tmp_path):
    from markdown_it import MarkdownIt

    report = samples.run(tmp_path).report
    report["verdict"]["fix"] = "Run `a <img> b` (`c`), not a`<i>`.py or `<b>."
    markdown = MarkdownIt().render(render_markdown(report))
    expected = (
        "Run <code>a &lt;img&gt; b</code> (<code>c</code>), not a`&lt;i&gt;`.py or `&lt;b&gt;."
    )
    assert expected in markdown and expected in render_html(report, Charts())
