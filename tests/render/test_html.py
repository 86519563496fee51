"""The pages, in a real browser."""

import re

import pytest
from support.cluster import Cluster, Playback
from support.jobs import PRELUDE, ROOT, wait_until
from support.model_summaries import gpt, part
from support.servers import Engine
from support.traces import input_bound

import whyidle
from whyidle.model.charts import Charts
from whyidle.render.html.pages import render_html


def hover_and_zoom(page):
    """Check that all charts zoom together, and return the first one's legend under the pointer."""
    chart = page.locator(".u-over").first
    spans = "() => plots.map(p => p.scales.x.max - p.scales.x.min)"
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    whole = page.evaluate(spans)
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 40)
    page.wait_for_function("() => plots[0].cursor.idx != null")
    legend = page.locator(".u-legend").first.inner_text()
    page.mouse.down()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 40, steps=4)
    page.mouse.up()
    assert page.evaluate(spans) == pytest.approx([0.2 * whole[0]] * len(whole), rel=0.05)
    chart.dblclick()
    assert page.evaluate(spans) == pytest.approx(whole)
    return legend


def test_a_run_leads_with_its_line_and_keeps_the_users_text_as_text(project, opened, nvml):
    name = "<img>&amp;.py"
    project.write(
        PRELUDE,
        """
        from support import simulator
        simulator.stream.operator_s = 0.0003

        def collate(rows, b=1):
            time.sleep(0.04 * (0 <b> -1))  # fmt: skip
            return torch.stack(rows)

        optimizer = sgd(model.to("sim"))
        for x in batches(50, collate_fn=collate):
            model(x.to("sim")).sum().backward()
            optimizer.step()
        """,
        name=name,
    )
    project.record(name, env=nvml)
    page = opened(file="run/report.html")
    assert "waits for data" in page.locator("h1").inner_text()
    assert "(0 <b> -1)" in page.locator("mark").inner_text()
    assert name in page.title() and not page.locator("img, b").count()
    assert page.locator(".tracks th").all_inner_texts()[:2] == ["host", "device"]
    assert "GPU utilization, %" in page.locator(".u-title").all_inner_texts()
    assert "step " in hover_and_zoom(page)

    (project.path / name).write_text("# Its lines have moved.\n" * 50)
    assert not opened("report", "run").locator("pre").count()

    report = {**project.summary(), "model": gpt()}
    markup = part("GPT.<img>", 1, type="<b>", where=f"{name}:1", flops=1e9, moved_bytes=1e9)
    report["model"]["modules"].append(markup)
    report["model"]["operators"].append(markup)
    (project.path / "page.html").write_text(render_html(report, Charts()))
    page = opened()
    leaf = page.locator(".tree .row", has_text="down Linear")
    assert not leaf.is_visible() and not page.locator("img, b").count()
    page.locator("summary", has_text="mlp").press("Enter")
    assert leaf.is_visible() and "500 TFLOP/s" in leaf.inner_text()
    assert (page.locator(".roofline circle").count(), page.locator(".roof").count()) == (3, 2)
    assert page.locator(".bars tr", has_text="activations").count()


def test_ranks_get_a_heat_map_and_a_long_run_keeps_its_spike(project, opened):
    cluster = Cluster(8, steps=3000)
    cluster.ms["input"][5] += 60
    cluster.ms["residual"][5, 1234] += 5000
    cluster.write(lambda node: project.path / "run")
    page = opened("report", "run")
    assert "on rank 5" in page.locator(".kind").first.inner_text()
    assert "steps " in hover_and_zoom(page)
    assert re.search(r"off the scale, up to 5,\d+ ms", page.inner_text("#timeline"))
    page.locator("#heat .u-over").hover(position={"x": 100, "y": 16 * 5.5})
    assert page.inner_text("#heat .readout").strip().startswith("rank 5: ")


def test_a_trace(project, opened):
    page = opened("report", input_bound().save(project.path / "trace.json"))
    assert "idle: loading data" in page.locator("main").inner_text()
    assert "loading data" in hover_and_zoom(page)
    bar = page.locator(".bars tr", has_text="idle: loading data").locator(".bar")
    marker = page.locator(".u-series", has_text="loading data").locator(".u-marker")
    assert bar.get_attribute("data-phase") == "input" and "--input" in marker.get_attribute("style")


def test_a_server(project, opened):
    engine = Engine()
    pages = (engine.serve(4, queue_s=2).page(4, at_s // 10 * 6, at_s=at_s) for at_s in range(30))
    (project.path / "scrapes.txt").write_text("".join(pages))
    page = opened("report", "scrapes.txt")
    assert "Latency against concurrency" in page.locator("h2").all_inner_texts()
    assert "12" in hover_and_zoom(page)


def test_a_comparison(opened):
    page = opened("compare", *(ROOT / f"tests/recorded/format-1{end}" for end in ("", "-causes")))
    assert "the speed for each" in page.locator("h1").inner_text()
    assert page.locator(".track").count() == 2
    assert "before" in hover_and_zoom(page)


def test_the_live_page_follows_the_run_unless_it_is_zoomed(project, browser):
    cluster = Cluster(2, 600)
    cluster.ms["input"][:, 480:] += 200
    playback = Playback(cluster, project.path / "run")
    last_step = "JSON.parse(data.textContent).charts[0].steps.at(-1)[1]"
    page = browser.new_page()
    troubles = []
    page.on("pageerror", lambda error: troubles.append(str(error)))
    playback.advance(0.2)
    with project.serving("run", "--interval", "0.2") as (_, url):
        page.on("request", lambda request: request.url == url or troubles.append(request.url))
        wait_until(lambda: page.goto(url).ok)
        page.get_by_text("Zoom in").click()
        playback.advance(0.9)
        page.get_by_text("Paused").wait_for()
        assert page.evaluate(last_step) < 200
        page.locator(".u-over").first.dblclick()
        page.mouse.move(0, 0)
        page.wait_for_function(f"() => {last_step} > 500 && plots[0].scales.y.max > 300")
    page.get_by_text("out of date").wait_for()
    assert not troubles


def test_a_report_shows_itself_in_a_notebook(project, opened):
    shown = whyidle.load(ROOT / "tests/recorded/format-1")._repr_html_()
    (project.path / "page.html").write_text(f"<!doctype html><meta charset=utf-8>{shown}")
    assert opened().frame_locator("iframe").locator(".u-title").first.inner_text()


def test_markup_and_control_characters_are_escaped_wherever_they_are():
    report = whyidle.load(ROOT / "tests/recorded/format-1")
    text = '</script>"{{ 1 }}\x1b\u202e\udcff'
    report["job"]["name"] = text
    report["verdict"].update(headline=text, evidence=text, where=text, fix=text)
    report["not_measured"] = [{"id": "other", "what": text, "why": text}]
    page = render_html(report, Charts(source={1: text}))
    assert page.count(r"&lt;/script&gt;&#34;{{ 1 }}\x1b\u202e\udcff") == 9
    assert "default-src 'none'" in page and "connect-src" not in page


def test_a_page_that_cannot_be_written_gets_one_line(project):
    result = project.whyidle("report", ROOT / "tests/recorded/format-1", "--html", "no/such.html")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
