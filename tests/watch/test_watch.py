"""`whyidle watch`: in a real terminal, in a pipe, and under a real Prometheus."""

import contextlib
import copy
import itertools
import json
import shlex
import shutil
import socket
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest
from support.cluster import Cluster, Playback
from support.jobs import PRELUDE, WHYIDLE, environment, kinds, wait_until
from support.samples import HANGS_UNTIL_GO
from support.screens import draw
from support.servers import Engine, reply, serving

from whyidle.watch.run_follower import Follower


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH")


def half_of_a_run_with_a_straggler(folder):
    cluster = Cluster(16, steps=200)
    cluster.ms["input"][11] += 60
    return Playback(cluster, folder).advance(0.5)


@pytest.fixture
def playback(project):
    return half_of_a_run_with_a_straggler(project.path / "run")


@pytest.fixture(scope="module")
def shared_view(tmp_path_factory):
    playback = half_of_a_run_with_a_straggler(tmp_path_factory.mktemp("view") / "run")
    return Follower(playback.folder).look()


@pytest.fixture
def view(shared_view):
    return copy.deepcopy(shared_view)


class Terminal:
    """A shell in a tmux server of its own, 24 lines high."""

    def __init__(self, project, columns, env):
        self._project = project
        self._env = {"LANG": "C.UTF-8", "NO_COLOR": "", **env}
        self.tmux("-f", "/dev/null", "new", "-d", "-x", columns, "-y", 24, "bash --norc -i")

    def tmux(self, *words):
        return self._project.call("tmux", "-u", "-S", "tmux.socket", *words, env=self._env).stdout

    def type(self, *keys):
        self.tmux("send-keys", *keys)

    def watch(self, *words):
        self.type(f"{shlex.join([*WHYIDLE, 'watch', *words])}; echo status $?", "Enter")

    def shows(self, text, *flags):
        """Wait until the screen holds the text, and return all of the screen."""

        def screen_with_the_text():
            screen = self.tmux("capture-pane", "-p", *flags)
            return screen if text in screen else None

        return wait_until(screen_with_the_text)


@pytest.fixture
def terminal(project):
    opened = []

    def open_one(columns, **env):
        opened.append(Terminal(project, columns, env))
        return opened[-1]

    yield open_one
    for screen in opened:
        screen.tmux("kill-server")


@needs("tmux")
@pytest.mark.parametrize("columns", [80, 200])
def test_a_run_in_a_terminal(playback, terminal, columns):
    screen = terminal(columns)
    screen.watch("run")
    lines = screen.shows("CPU").splitlines()
    assert lines[0].startswith("train.py  running") and lines[0].endswith("q quits")
    assert len(lines[0]) == columns
    assert any(line.startswith("INPUT STRAGGLER on rank 11") for line in lines)
    (waits,) = (line for line in lines if line.startswith("  input"))
    assert "▆" * 10 in waits and ("node" in waits) == (columns == 200)
    assert any(line.split()[:2] == ["11", "node1"] for line in lines)
    assert "\x1b[38;5;214m" in screen.shows("CPU", "-e")

    screen.type("C-z")
    assert "q quits" not in screen.shows("Stopped")
    screen.type("bg; sleep 0.3; fg; echo ended $?", "Enter")
    screen.shows("q quits")
    screen.tmux("resize-window", "-x", 50)
    screen.shows("INPUT STRAGGLER on rank 11: the others wait for it\n")
    playback.advance(1)
    assert "200 steps" in screen.shows("ended 0", "-S", "-50")


@needs("tmux")
def test_the_machine_in_a_terminal_with_no_colour(terminal, nvml):
    screen = terminal(80, **nvml, NVML_UTIL="12,90", NVML_FAULT="shared", NO_COLOR="1")
    screen.watch()
    text = screen.shows("LOW GPU UTIL", "-e")
    assert "\x1b" not in text and "GPU 1  90%" in text and "550 W" in text and "4242" in text
    screen.type("q")
    assert "GPU 1" not in screen.shows("status 0")
    screen.type("echo; stty -a | grep -o ' icanon .* echo '", "Enter")
    screen.shows("\n icanon iexten echo")


@pytest.mark.parametrize("width", [1, 20, 40, 80, 159, 160, 400])
@pytest.mark.parametrize("height", [1, 8, 24, 100])
def test_any_window_holds_the_screen_and_names_stay_text(view, width, height):
    view.report["job"]["name"] = view.report["ranks"][11]["host"] = "\x1b[2J\n訓練" * 9
    view.notices.append("a\x1b]0;title\x07")
    lines = draw(view, width, height)
    assert 0 < len(lines) <= height and not any("\x1b" in line or "\n" in line for line in lines)
    assert all(len(line) + line.count("訓") + line.count("練") <= width for line in lines)


@pytest.mark.parametrize("width", [60, 80, 200])
@pytest.mark.parametrize("height", [20, 24, 30, 100])
def test_tables_give_up_rows_so_that_the_last_line_is_not_cut_off(view, width, height):
    assert any("CPU " in line for line in draw(view, width, height))


def test_a_wide_character_is_not_cut_in_half_and_its_colour_ends(view):
    view.report["job"]["name"] = "訓練"
    assert draw(view, 3, 1, colour=True) == ["\x1b[1m訓 \x1b[0m"]


def test_users_text_is_never_taken_for_markup(view):
    text = "[/]:x:[red]"
    view.report["job"]["name"] = view.report["ranks"][11]["host"] = text
    view.report["verdict"]["headline"] = text
    view.notices.append(text)
    assert sum(text in line for line in draw(view, 100, 50)) == 4


def test_a_gpu_s_chart_ends_in_blanks_once_its_readings_stop(view):
    view.gpus = view.gpus[:2]
    view.gpus[0].history[:] = [100] * 10
    view.gpus[1].history[:] = [100] * 5 + [None] * 5
    current, stale = (line for line in draw(view, 80, 50) if line.startswith("node0"))
    assert (current.index("▇"), current.count("▇"), stale.count("▇")) == (stale.index("▇"), 10, 5)


def test_a_terminal_without_unicode_gets_ascii_charts(view):
    assert any("#" * 10 in line for line in draw(view, 80, 24, encoding="ascii"))


def test_in_a_pipe_a_real_job_s_hang_is_a_line_and_its_end_is_the_report(project):
    project.write(PRELUDE, HANGS_UNTIL_GO)
    job = project.start("run", "--hang-after", "1", "train.py", stderr=subprocess.DEVNULL)
    wait_until(lambda: list(project.path.glob("whyidle-runs/*/*/launcher.journal")))
    watch = project.start("watch", "whyidle-runs", "--interval", "0.2", stdout=subprocess.PIPE)
    line = next(line for line in watch.stdout if "HANG" in line)
    (project.path / "go").touch()
    assert "31 steps" in line and project.line_of("# blame") in line and "\x1b" not in line
    assert "train.py finished" in watch.stdout.read()
    assert (watch.wait(), job.wait()) == (0, 0)


def test_a_recorded_machine_reads_like_a_log(project, nvml):
    words = "watch", "--duration", "1.5", "--out", "run", "--json", "--price-per-hour", "2"
    result = project.whyidle(*words, env={**nvml, "NVML_UTIL": "20,20"})
    summary = json.loads(result.stdout)
    assert "GPU 20% 20%" in result.stderr and summary == project.summary()
    assert "LOW_GPU_UTILIZATION" in kinds(summary) and summary["cost"]["gpu_count"] == 2
    again = json.loads(project.whyidle("report", "run", "--json").stdout)
    assert (again["gpus"], again["status"]) == (summary["gpus"], "complete")


def test_the_command_runs_once_after_the_recording_is_saved(project, nvml):
    command = "ls run/final_summary.json >> done"
    words = "watch", "--when-idle", "1", "--interval", "1h", "--out", "run", "--exec", command
    assert project.whyidle(*words, env=nvml).returncode == 0
    assert (project.path / "done").read_text() == "run/final_summary.json\n"


@pytest.mark.parametrize(
    "then", ["pass", pytest.param("time.sleep(600)", marks=pytest.mark.slow)], ids=["ends", "hangs"]
)
def test_the_command_waits_for_a_run_that_starts_up_or_makes_steps(project, nvml, then):
    project.write(f"""
        import time, whyidle
        time.sleep(2)
        for _ in range(40):
            with whyidle.span("forward"):
                time.sleep(0.05)
            whyidle.step()
        open("trained", "w").close()
        {then}
    """)
    job = project.start("run", "--out", "run", "train.py", stderr=subprocess.DEVNULL)
    try:
        wait_until((project.path / "run/recordings/launcher.journal").exists)
        words = "run", "--when-idle", "0.5", "--interval", "0.2", "--exec", "cp trained fired"
        result = project.whyidle("watch", *words, env=nvml)
    finally:
        job.kill()
        job.wait()
    assert result.returncode == 0 and (project.path / "fired").exists(), result.stderr
    assert "the job is at work" in result.stdout


@pytest.mark.parametrize(
    ("env", "status", "said"),
    [
        ({"NVML_UTIL": "0,3"}, 0, "a GPU is at work"),
        ({"NVML_FAULT": "unsupported"}, 0, "gives no utilization"),
        ({"NVML_FAULT": "lost"}, 0, "gives no utilization"),
        ({"NVML_FAULT": "no_driver"}, 2, "No NVIDIA driver"),
    ],
)
def test_an_unknown_reading_is_never_idle(project, nvml, env, status, said):
    words = "--when-idle", "1", "--duration", "2", "--interval", "0.1", "--exec", "touch done"
    result = project.whyidle("watch", *words, env=nvml | env)
    assert result.returncode == status and said in result.stdout + result.stderr
    assert not (project.path / "done").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nowhere"], "No such file"),
        (["."], "not a run folder"),
        (["--when-idle", "1m"], "together"),
        (["--host", "no such address:"], "cannot listen"),
    ],
)
def test_a_mistake_is_named(project, words, cause):
    result = project.whyidle("watch", *words)
    assert result.returncode == 2 and cause in result.stderr.splitlines()[-1]


def get(url, **headers):
    """Return the body, or the status of a refusal, or None if nothing answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers)) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def test_the_page_is_for_this_machine_alone(project):
    with (
        serving(lambda h: reply(h, Engine().page(3))) as server,
        project.serving("--metrics", server) as (watch, url),
    ):
        assert "3 running" in watch.stderr.readline()
        listening = [c for c in psutil.Process(watch.pid).net_connections() if c.status == "LISTEN"]
        assert [c.laddr.ip for c in listening] == ["127.0.0.1"]
        address, query = url.split("?")
        assert json.loads(get(f"{address}summary.json?{query}"))["serving"]["source"] == "vLLM"
        assert get(url, Host="rebound.example") == 403
        assert get(f"{address}../final_summary.json?{query}") == 404


def test_without_the_token_there_are_only_metrics_that_name_no_file(project):
    project.write(
        """
        import time, whyidle
        for _ in range(20):
            with whyidle.span("input"):
                time.sleep(0.02)
            with whyidle.span("forward"):
                time.sleep(0.001)
            whyidle.step()
    """,
        name="acquisition.py",
    )
    project.whyidle("run", "acquisition.py")
    with project.serving("whyidle-runs") as (_, url):
        address, token = url.split("?token=")
        wait_until(lambda: isinstance(get(url), str))
        assert "acquisition" in get(url)
        for path in ("", "summary.json", "?token=", f"?token={token[:-1]}", "?token=%C3%A9%FF"):
            assert get(address + path) == 403
        open_metrics = get(f"{address}metrics")
        assert "whyidle_steps{" in open_metrics and "acquisition" not in open_metrics
        assert 'script="acquisition.py"' in get(
            f"{address}metrics", Authorization=f"Bearer {token}"
        )


@needs("prometheus")
def test_prometheus_scrapes_a_live_run_and_its_export(project, playback):
    name = 'a"} 1\\ {b="é'
    playback.folder = playback.folder.rename(project.path / name)
    exported = project.whyidle("export", name, "--to", "prometheus").stdout
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        _, live = stack.enter_context(project.serving(name))
        plain = {"Content-Type": "text/plain; version=0.0.4"}
        saved = stack.enter_context(serving(lambda handler: reply(handler, exported, **plain)))
        targets = [{"targets": [url.split("/")[2] for url in (live, saved)]}]
        job = {"job_name": "gpus", "scrape_interval": "1s", "static_configs": targets}
        project.write(json.dumps({"scrape_configs": [job]}), name="prometheus.yml")
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"
        command = ["prometheus", *flags, f"--web.listen-address={address}"]
        server = stack.enter_context(subprocess.Popen(command, cwd=project.path, env=environment()))
        stack.callback(server.kill)

        def query(text):
            answer = get(f"http://{address}/api/v1/query?query={text}")
            return json.loads(answer)["data"]["result"] if isinstance(answer, str) else []

        wait_until(lambda: len(query("whyidle_finding_speedup")) >= 2)
        findings = [series["metric"] for series in query("whyidle_finding_speedup")]
        assert {(labels["run"], labels["rank"]) for labels in findings} == {(name, "11")}
        shares = itertools.count(0.5, 0.001)  # Or the readings would go stale.
        latest = "whyidle_gpu_latest_utilization_ratio"
        readings = wait_until(lambda: playback.advance(next(shares)) and query(latest))
        assert {series["value"][1] for series in readings} == {"0.99"}
