"""What a reader sees on the charts, in a real browser: readouts, axes and colours."""

import numpy as np
import pytest
from support import samples
from support.browser import DESKTOP, PHONE
from support.cluster import USUAL_MS, Cluster
from support.jobs import ROOT

from whyidle.model.readings import Gpu, Series
from whyidle.pipeline import diagnose_paths, diagnose_run
from whyidle.render.html import bars
from whyidle.render.html.pages import render_html
from whyidle.render.style import Style
from whyidle.render.text import render_text
from whyidle.report.chart_readings import chart_readings

STEP_MS = sum(USUAL_MS.values()) + 5  # With its communication.
COLOURS = {
    "#e69f00": "input",
    "#56b4e9": "forward",
    "#0072b2": "backward",
    "#009e73": "optimizer",
    "#d55e00": "residual",
    "#d9cd2e": "collective",
    "#000000": None,
}


class Chart:
    """One chart of a page. Places are in its axes' own units."""

    def __init__(self, page, title="Step time"):
        self.page = page
        self.root = page.locator(".uplot", has=page.locator(".u-title", has_text=title))
        self.area = self.root.locator(".u-over")
        self.area.scroll_into_view_if_needed()

    def ask(self, expression, *arguments):
        function = f"(plot, [x, y]) => {expression}"
        script = f"(root, given) => ({function})(plots.find(p => p.root == root), given)"
        return self.root.evaluate(script, arguments)

    def pixel(self, x):
        box = self.area.bounding_box()
        return {"x": box["x"] + self.ask("plot.valToPos(x, 'x')", x), "y": box["y"] + 8}

    def read(self, x):
        self.page.mouse.move(**self.pixel(x))
        return self.readout

    def drag(self, start, end):
        self.page.mouse.move(**self.pixel(start))
        self.page.mouse.down()
        self.page.mouse.move(**self.pixel(end))
        self.page.mouse.up()

    def colour(self, x, y):
        place = "plot.valToPos(x, 'x', true), plot.valToPos(y, 'y', true)"
        pixel = self.ask(f"[...plot.ctx.getImageData({place}, 1, 1).data]", x, y)
        return COLOURS["#" + bytes(pixel[:3]).hex()]

    def value(self, label):
        return self.root.locator(".u-series", has_text=label).locator(".u-value").inner_text()

    def reaches(self, ms):
        """Return whether the y axis ends near this height, and cuts nothing off."""
        return 0.9 * ms < self.top < 1.1 * ms and "off the scale" not in self.root.inner_text()

    @property
    def readout(self):
        return self.root.locator(".readout").inner_text().strip()

    @property
    def top(self):
        """The highest label of the y axis."""
        return float(self.ask("plot.axes[1]._values.at(-1)").replace(",", ""))

    @property
    def view(self):
        return self.ask("[plot.scales.x.min, plot.scales.x.max]")

    @property
    def edges(self):
        """When each step starts."""
        return self.page.evaluate("JSON.parse(data.textContent).charts[0].edges")


@pytest.fixture(scope="module")
def tab(browser):
    page = browser.new_page(viewport=DESKTOP, has_touch=True)
    page.errors = []
    page.shown = None
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    return page


@pytest.fixture
def show(tab, tmp_path):
    def show(diagnosis):
        tab.set_viewport_size(DESKTOP)
        if tab.shown is diagnosis:  # Loading a page is most of a test's time.
            tab.evaluate("hiddenSeries.clear(), timeline.replaceChildren(), draw()")
            return tab
        (tmp_path / "page.html").write_text(render_html(diagnosis.report, diagnosis.charts()))
        tab.goto((tmp_path / "page.html").as_uri())
        tab.shown = diagnosis
        return tab

    yield show
    assert not tab.errors


def diagnosed(cluster, folder):
    cluster.write(lambda node: folder)
    return diagnose_paths(folder)


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    """Forty steps of 100 ms. The first compiles for 30 s, and the 21st loads for 2 s more."""
    cluster = Cluster(2, steps=40, jitter=0)
    cluster.ms["forward"][:, 0] += 30_000
    cluster.ms["input"][:, 20] += 2000
    return diagnosed(cluster, tmp_path_factory.mktemp("stalled"))


def test_both_edges_of_a_bar_read_as_its_own_step(show, stalled):
    chart = Chart(show(stalled))
    start, end = chart.edges[20:22]
    for x in (start + 0.02, end - 0.02):
        assert chart.read(x) == "step 21: 2,100 ms"
        assert (chart.value("input"), chart.value("forward")) == ("2,004", "28")
    assert chart.read(end + 0.02) == "step 22: 100 ms"
    assert chart.read(start - 0.02) == "step 20: 100 ms"
    assert Chart(chart.page, "Own work").read(end - 0.2) == "rank 0: 2,095 ms in step 21"


def test_the_y_axis_follows_each_zoom_and_reset(show, stalled):
    chart = Chart(show(stalled))
    edges = chart.edges
    opening = chart.view
    assert edges[0] < opening[0] < edges[1] and opening[1] == edges[-1]
    assert STEP_MS <= chart.top <= 2 * STEP_MS
    assert "off the scale, up to 30,100 ms" in chart.root.inner_text()
    chart.drag(edges[17], edges[24])
    assert chart.reaches(2100)
    assert Chart(chart.page, "GPU power").view == pytest.approx([edges[17], edges[24]], abs=0.01)
    chart = Chart(chart.page)
    chart.drag(edges[21] + 0.01, edges[24] - 0.01)
    assert chart.reaches(STEP_MS)
    chart.area.dblclick()
    assert STEP_MS <= chart.top <= 2 * STEP_MS and chart.view == opening


@pytest.mark.slow
def test_the_page_opens_on_the_steps_and_zooms_out_to_the_start(show, stalled):
    chart = Chart(show(stalled))
    start, end = chart.view
    assert end == chart.edges[-1] and 0 < chart.edges[1] - start < 0.15 * (end - start)
    for _ in range(3):
        chart.page.get_by_text("Zoom out").click()
    assert chart.view[0] == 0 and chart.top <= 2 * STEP_MS
    assert chart.read(0.5) == "" and chart.read(5) == "step 1: 30,100 ms, warm-up"
    chart.drag(2, chart.edges[3])
    assert chart.reaches(30_100)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [3, 20])
def test_a_lasting_slowdown_stays_on_the_scale(show, tmp_path, ratio):
    cluster = Cluster(2, steps=80, jitter=0)
    cluster.ms["input"][:, -6:] += (ratio - 1) * STEP_MS
    chart = Chart(show(diagnosed(cluster, tmp_path)))
    assert chart.reaches(ratio * STEP_MS)


def test_hiding_a_phase_leaves_the_others_their_colours_and_heights(show, stalled):
    chart = Chart(show(stalled))
    chart.drag(*chart.edges[5:15:9])
    x = chart.edges[10] + 0.05
    heights_ms = (2, 20, 50, 80)
    assert [chart.colour(x, ms) for ms in heights_ms] == ["input", "forward", *["backward"] * 2]
    chart.root.locator(".u-series th", has_text="forward").click()
    assert [chart.colour(x, ms) for ms in (2, 20, 50, 63)] == [
        *("input", "backward", "backward", "optimizer")
    ]
    assert chart.top < 80


def test_keys_read_and_zoom(show, stalled):
    chart = Chart(show(stalled))
    opening = chart.view
    chart.area.press("End")
    chart.area.press("ArrowLeft")
    assert chart.readout == "step 39: 100 ms"
    chart.read(chart.edges[21] + 0.05)
    chart.area.press("ArrowLeft")
    assert chart.readout == "step 21: 2,100 ms"
    chart.area.press("+")
    assert np.ptp(chart.view) == pytest.approx(np.ptp(opening) / 2) and chart.reaches(2100)
    chart.area.press("Home")
    assert chart.readout.startswith("step 1:") and chart.view[0] < 16 < chart.view[1]
    chart.area.press("0")
    assert chart.view == opening


def test_fingers_read_and_zoom(show, stalled):
    page = show(stalled)
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => plots[0].width < 360")
    chart = Chart(page)
    edges = chart.edges
    opening = chart.view
    session = page.context.new_cdp_session(page)

    def swipe(*fingers):
        """Each finger is where it goes down, and where it lifts."""
        paths = [[{**chart.pixel(x), "id": i} for x in xs] for i, xs in enumerate(fingers)]
        moments = [*zip(*paths, strict=True), ()]
        for kind, points in zip(("Start", "Move", "End"), moments, strict=True):
            if kind == "End":  # Lifting at speed is a fling, which swallows the next tap.
                page.wait_for_timeout(200)
            event = {"type": f"touch{kind}", "touchPoints": list(points)}
            session.send("Input.dispatchTouchEvent", event)

    page.touchscreen.tap(**chart.pixel(edges[21] - 0.1))
    assert chart.readout == "step 21: 2,100 ms" and chart.view == opening
    swipe((edges[15], edges[30]))
    assert chart.view == pytest.approx([edges[15], edges[30]], abs=0.05) and chart.reaches(2100)
    page.get_by_text("Reset", exact=True).tap()
    page.wait_for_function("() => !isZoomed()", timeout=5000)
    assert chart.view == opening
    middle = sum(opening) / 2
    swipe((middle - 1, middle - 2), (middle + 1, middle + 2))
    assert np.ptp(chart.view) == pytest.approx(np.ptp(opening) / 2, rel=0.05)


def test_batches_made_by_hand_are_input_and_a_checkpoint_is_not(virtual):
    job = virtual("""
        def get_batch():
            spend(60)
            return torch.ones(4, 8)
        def save():
            block(200)
        net = Net()
        for step in range(40):
            x = get_batch()
            learn(net, net(x))
            if step % 20 == 9:
                save()
    """)
    assert job.verdict["kind"] == "INPUT_BOUND"
    chart = diagnose_run(job.run).charts().step_chart
    assert chart.phases_ms["input"][2:-1] == pytest.approx([60] * 37, abs=3)
    assert max(chart.phases_ms["residual"]) == pytest.approx(200, abs=3)
    (typical,) = (block for block in chart.tracks["host"] if block.phase == "input")
    assert typical.length_ms == pytest.approx(60, abs=1)


def test_a_blamed_rank_has_its_own_row_among_many(tmp_path):
    cluster = Cluster(40, steps=12)
    cluster.ms["input"][33] += 60
    diagnosis = diagnosed(cluster, tmp_path)
    charts = diagnosis.charts()
    assert charts.step_chart.rank == 33 and charts.heat.blamed == ["rank 33"]
    assert next(iter(bars.rank_steps(diagnosis.report).tracks)) == "rank 33"


@pytest.mark.slow
def test_a_straggler_is_named_and_set_beside_the_other_ranks(show, tmp_path):
    cluster = Cluster(48, steps=12, jitter=0)
    cluster.ms["input"][43] += 60
    cluster.readings[43] = {"power_w": 300.0}
    page = show(diagnosed(cluster, tmp_path))
    assert page.locator(".u-title").first.inner_text() == "Step time on rank 43, ms"
    assert page.get_by_text("A typical step on rank 43").count() == 1
    card = page.locator(".card", has_text="Ranks side by side")
    assert card.locator("th.blamed").inner_text() == "rank 43"
    inputs = card.locator(".bar[data-phase=input]").evaluate_all("bars => bars.map(b => b.title)")
    assert inputs == ["input: 64.0 ms", *["input: 4.0 ms"] * 3]

    heat = Chart(page, "Own work")
    heat.area.press("End")
    assert heat.readout == "rank 43: 155 ms in step 11"  # The last step is not compared.
    heat.area.press("ArrowUp")
    assert heat.readout.startswith("rank 42: 95 ms")
    power = Chart(page, "GPU power")
    power.read(power.edges[5])
    assert power.root.locator(".blamed th").inner_text().strip() == "GPU 3 of node5"
    assert power.value("GPU 3") == "300"


def test_a_stored_summary_has_its_ranks_side_by_side():
    stored = diagnose_paths(ROOT / "tests/recorded/format-1-ranks/final_summary.json")
    assert list(bars.rank_steps(stored.report).tracks) == ["rank 0", "rank 1"]


def dmon(folder, *gpus):
    """Return the diagnosis of a log with no times. Each GPU is its list of utilizations."""
    polls = zip(*gpus, strict=True)
    rows = (f"{gpu} 100 {util}\n" for poll in polls for gpu, util in enumerate(poll))
    (folder / "dmon.log").write_text("# gpu pwr sm\n# Idx W %\n" + "".join(rows))
    return diagnose_paths(folder / "dmon.log")


def test_a_log_with_no_times_is_charted_by_reading(show, tmp_path):
    diagnosis = dmon(tmp_path, [0] * 5 + [80, 90] * 25 + [0] * 1945)
    page = show(diagnosis)
    assert "busy 2% of the time, and 85% while active" in page.inner_text("h1")
    assert "2% busy; while active, 85% busy, 100 W" in render_text(diagnosis.report, Style(False))
    chart = Chart(page, "GPU utilization")
    assert chart.view == [1, 2000]
    chart.drag(2, 60)
    for x, reading, util_pct in ((5.3, 5, "0"), (5.7, 6, "80"), (7.3, 7, "90")):
        assert (chart.read(x), chart.value("GPU 0")) == (f"reading {reading}", util_pct)


@pytest.mark.parametrize(
    ("gpus", "headline"),
    [
        ([[90] * 60 + [0] * 40], "the GPU was busy 90% of its active time."),
        ([[90] * 40 + [0] * 60], "only briefly; the GPU was mostly idle: busy 36% of the time"),
        ([[0] * 90 + [50] * 10], "the GPU was mostly idle: busy 5% of the time, and 50% while"),
        ([[90] * 100, [90] * 10 + [0] * 90], "only briefly; 1 of the 2 GPUs in use was mostly"),
    ],
)
def test_a_mostly_idle_log_leads_with_the_whole(tmp_path, gpus, headline):
    assert dmon(tmp_path, *gpus).report["verdict"]["headline"].startswith(headline)


def test_a_blamed_gpu_has_its_own_line_among_sixteen(show, tmp_path):
    rows = ["timestamp, index, utilization.gpu, clocks.sm, clocks.max.sm, temperature.gpu"]
    for second, gpu in np.ndindex(30, 16):
        readings = "1200, 1980, 88" if gpu == 13 else f"{1980 - gpu}, 1980, 60"
        rows.append(f"2026/03/01 10:00:{second:02}, {gpu}, 99, {readings}")
    (tmp_path / "gpus.csv").write_text("\n".join(rows))
    page = show(diagnose_paths(tmp_path / "gpus.csv"))
    assert "GPU 13" in page.inner_text("h1")
    chart = Chart(page, "GPU clock")
    assert chart.read(10.2) == "at 10 s"
    assert (chart.value("GPU 13"), chart.value("9 more")) == ("1,200", "1,965\N{EN DASH}1,974")
    assert chart.colour(10, 1200) == "residual"


@pytest.mark.slow
def test_logs_of_different_times_keep_their_places_with_a_gap_between(show, tmp_path):
    for gpu, hour in enumerate((10, 11)):
        rows = (f"2026/03/01 {hour}:{at:02}:00, {gpu}, {80 + gpu}\n" for at in range(20))
        (tmp_path / f"{gpu}.csv").write_text("timestamp, index, utilization.gpu\n" + "".join(rows))
    chart = Chart(show(diagnose_paths(*sorted(tmp_path.glob("*.csv")))), "GPU utilization")
    assert chart.read(40 * 60) == ""
    assert chart.read(70 * 60) == "at 1h 10m"
    assert (chart.value("GPU 0"), chart.value("GPU 1")) == ("\N{EN DASH}", "81")


def test_sessions_days_apart_are_charted_by_reading(tmp_path):
    rows = (f"2026/03/0{day} 10:00:{at:02}, 0, 90\n" for day in (1, 5) for at in range(30))
    (tmp_path / "gpu.csv").write_text("timestamp, index, utilization.gpu\n" + "".join(rows))
    (chart,) = diagnose_paths(tmp_path / "gpu.csv").charts().readings
    assert (chart.axis, chart.xs) == ("reading", list(range(1, 61)))


def test_thinned_readings_keep_a_lone_dip_and_a_lone_spike():
    values = np.full(1_000_000, 50.0)
    values[[123_456, 654_321]] = 0, 100
    gpu = Gpu(0, None, None, Series(np.arange(1e6), {"util_pct": values}))
    (chart,) = chart_readings([gpu], None, [])
    lows, highs = chart.lows["GPU 0"], chart.lines["GPU 0"]
    assert (len(lows) + len(highs), min(lows), max(highs)) == (1000, 0, 100)
    assert chart.xs[lows.index(0)] <= 123_456 < chart.cell_ends[lows.index(0)]


def test_a_traced_gpu_shows_its_exposed_communication(show, tmp_path):
    page = show(samples.traced_ranks(tmp_path))
    chart = Chart(page, "The time of GPU 0 on rank 2")
    # Of each 100 ms step, 80 ms are forward and 20 ms an all-reduce.
    assert (chart.colour(0.04, 50), chart.colour(0.09, 50)) == ("backward", "collective")
    assert "exposed communication" in chart.root.inner_text()
