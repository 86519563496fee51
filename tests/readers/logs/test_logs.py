"""Logs of nvidia-smi, DCGM and vmstat, written here in each tool's layout, and the health rules."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whyidle.errors import UnreadableError
from whyidle.model.log import Layout
from whyidle.pipeline import report_on
from whyidle.render.style import Style
from whyidle.render.text import render_text


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")

    def read(*texts, **layout):
        paths = [folder / f"{number}.log" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        summary = report_on(*paths, layout=Layout(**layout))
        json.dumps(summary, allow_nan=False)
        assert render_text(summary, Style()).startswith("whyidle: ")
        return summary

    return read


def said(summary):
    return [" ".join(filter(None, (each["kind"], each["cause"]))) for each in summary["findings"]]


def gaps(summary):
    return "; ".join(gap["what"] for gap in summary["not_measured"])


def means(summary):
    return [(gpu["samples"], gpu["util_pct_mean"], gpu["power_w_mean"]) for gpu in summary["gpus"]]


# Two GPUs, four times: utilization and watts.
POLLS = [((20, 100.5), (90, 250.5)), ((40, 120.5), (100, 270.5))] * 2
ROWS = [(at, gpu, *pair) for at, poll in enumerate(POLLS) for gpu, pair in enumerate(poll)]
MEANS = [(4, 30, 110.5), (4, 95, 260.5)]
HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W]\n"
BODY = "".join(
    f"2026/03/01 10:00:0{at}.00{gpu}, {gpu}, {util} %, {1024 + gpu} MiB, {watts} W\n"
    for at, gpu, util, watts in ROWS
)
CSV = HEADER + BODY
BARE = CSV.replace(" %,", ",").replace(" MiB,", ",").replace(" W\n", "\n")


def columns(text, *order):
    rows = (line.split(", ") for line in text.splitlines())
    return "".join(", ".join(cells[at] for at in order) + "\n" for cells in rows)


def each_poll(head, row):
    return "".join(
        head.format(at=at) * (gpu == 0) + row.format(at=at, gpu=gpu, util=util, watts=watts)
        for at, gpu, util, watts in ROWS
    )


FORMS = {
    "csv": CSV,
    "another order": columns(CSV, 4, 2, 1, 0, 3),
    "no units": BARE,
    "shares": each_poll("index,Utilization,Power\n", "{gpu},{util}e-2,{watts}\n"),
    "utf-16": CSV.encode("utf-16"),
    "a BOM and CRLF": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons": BARE.replace(", ", ";").replace(".5", ",5").replace(";102", ";1.02"),
    "quoted decimal commas": BARE.replace(".5\n", ',5"\n')
    .replace("4, ", '4, "')
    .replace("5, ", '5, "'),
    "a title": "$ nvidia-smi --query-gpu=index,utilization.gpu --format=csv\nRun 3, slow\n\n" + CSV,
    "repeated headers": each_poll(
        HEADER, "2026/03/01 10:00:0{at}, {gpu}, {util}, [N/A], {watts}\n"
    ),
    "a torn line": CSV + "2026/03/01 10:00:04.000, 0, 9",
    "a torn cell": CSV + "2026/03/01 10:00:04.000, 0, 99 %, 1024 MiB, 1",
    "no index, but times": columns(CSV, 0, 2, 4),
    "no index, but memory": columns(CSV, 2, 3, 4),
    "no index, but headers": each_poll("utilization.gpu, power.draw\n", "{util}, {watts}\n"),
    "dmon": each_poll(
        "#Date Time gpu pwr gtemp mtemp sm mem\n#YYYYMMDD HH:MM:SS Idx W C C % %\n",
        " 20260301 10:00:0{at} {gpu} {watts} 50 - {util} 7\n",
    ),
    "dcgmi": each_poll(
        "#Entity   GPUTL  POWER  SMACT\nID               W\n", "GPU {gpu}  {util}  {watts}  N/A\n"
    ),
    "exporter": each_poll(
        "# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n",
        'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}",Hostname="a"}} {util}\n'
        'DCGM_FI_DEV_POWER_USAGE{{gpu="{gpu}",Hostname="a"}} {watts}\n'
        'DCGM_FI_DEV_GPU_TEMP{{gpu="{gpu}",Hostname="a"}} 9223372036854775794\n',
    ),
    "table": each_poll(
        "Sun Mar  1 10:00:0{at} 2026\n| NVIDIA-SMI 550.54  Driver Version: 550.54 |\n",
        "|   {gpu}  NVIDIA A10  On  | 00000000:0{gpu}:00.0 Off |   0 |\n"
        "| N/A  50C  P0  {watts}W / 300W |  900MiB / 23028MiB |  {util}%  Default |\n",
    ),
    "xml": each_poll(
        '<?xml version="1.0" ?>\n<nvidia_smi_log>'
        "<timestamp>Sun Mar  1 10:00:0{at} 2026</timestamp>",
        '<gpu id="0{gpu}"><utilization><gpu_util>{util} %</gpu_util></utilization>'
        "<power_readings><power_draw>{watts} W</power_draw></power_readings></gpu>\n",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_figures(read, form):
    summary = read(FORMS[form])
    assert means(summary) == MEANS
    assert said(summary)[0] == "MODERATE_GPU_UTILIZATION"
    assert ("unreadable line" in gaps(summary)) == ("torn" in form)
    assert ("read as 2 GPUs" in gaps(summary)) == ("no index" in form)


def test_columns_override_a_header(read):
    text = CSV.replace("utilization.gpu", "load")
    assert "--columns" in read(text)["verdict"]["evidence"]
    assert means(read(text, columns=("_", "index", "utilization.gpu", "_", "power.draw"))) == MEANS


def test_a_desktops_blips_after_the_job_are_not_the_jobs(read):
    summary = read(log(BUSY * 3, memory_used=9000) + log([3, 0, 6] * 50, memory_used=300))
    assert summary["gpus"][0]["active_util_pct_mean"] == 99


def test_thousands_are_not_taken_for_decimals(read):
    assert read(FORMS["semicolons"])["gpus"][0]["memory_used_bytes_max"] == 1 << 30


def test_no_header_is_refused_with_the_way_out(project):
    project.write(BODY, name="gpu.csv")
    result = project.whyidle("report", "gpu.csv")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "gpu.csv: its 5 columns are ambiguous" in result.stderr
    assert "--columns" in result.stderr
    names = "timestamp,index,utilization.gpu,_,power.draw"
    result = project.whyidle("report", "gpu.csv", "--json", "--columns", names)
    assert means(json.loads(result.stdout)) == MEANS


def test_rows_with_no_clue_to_their_gpu_say_so(read):
    text = columns(CSV, 2, 4)
    assert "read as 1 GPU" in gaps(read(text))
    assert means(read(text, gpu_count=2)) == MEANS


def log(utils, **others):
    names = ["timestamp", "index", "utilization_gpu", *others]
    rows = (
        [f"2026/03/01 10:{at // 60:02}:{at % 60:02}", 0, util, *others.values()]
        for at, util in enumerate(utils)
    )
    return "".join(", ".join(map(str, row)) + "\n" for row in (names, *rows))


BUSY = [99] * 10
CLOCKS = {"clocks_max_sm": 2000, "power_limit": 300, "power_draw": 295}
HEALTH = {
    "idle head and tail": (log([0] * 50 + BUSY + [0] * 200 + [2] + [0] * 9), ["COMPUTE_BOUND"]),
    "steady and low": (log([25, 28] * 9), ["LOW_GPU_UTILIZATION"]),
    "bursty": (log([100, 95, 0, 5] * 9), ["BURSTY_GPU", "MODERATE_GPU_UTILIZATION"]),
    "one pause": (log(BUSY * 2 + [0] * 5 + BUSY * 2), ["COMPUTE_BOUND"]),
    "light": (log(BUSY, power_draw=70, power_limit=300), ["BUSY_BUT_LIGHT", "COMPUTE_BOUND"]),
    "hot": (
        log(BUSY, clocks_sm=900, clocks_event_reasons_active="0x20", **CLOCKS),
        ["THROTTLED thermal", "COMPUTE_BOUND"],
    ),
    "capped": (
        log(BUSY, clocks_sm=1100, clocks_throttle_reasons_sw_power_cap="Active", **CLOCKS),
        ["THROTTLED power", "COMPUTE_BOUND"],
    ),
    "the bit alone": (
        log(BUSY, clocks_sm=1950, clocks_event_reasons_active="0x24", **CLOCKS),
        ["COMPUTE_BOUND"],
    ),
    "a low clock alone": (
        log(BUSY, clocks_sm=1100, clocks_event_reasons_active="0x2", **CLOCKS),
        ["COMPUTE_BOUND"],
    ),
    "idle, with the bit and a slow link": (
        log(
            [0] * 9,
            clocks_sm=300,
            clocks_event_reasons_active="0x4",
            pcie_link_gen_current=1,
            pcie_link_gen_max=4,
            **CLOCKS,
        ),
        ["GPU_UNUSED", "LOW_GPU_UTILIZATION"],
    ),
    "a slow link while busy": (
        log(BUSY, pcie_link_gen_current=1, pcie_link_gen_max=4),
        ["PCIE_DEGRADED", "COMPUTE_BOUND"],
    ),
    "full": (
        log(BUSY, memory_used=990, memory_total=999),
        ["COMPUTE_BOUND", "MEMORY_PRESSURE device"],
    ),
    "spare": (
        log(BUSY) + log([0] * 10).replace(", 0, 0", ", 1, 0"),
        ["GPU_UNUSED spare_gpu", "COMPUTE_BOUND"],
    ),
    "one reading": (log([99]), ["INCOMPLETE_DATA"]),
    "few SMs": ("# gpu sm smutil\n" + "0 99 20\n" * 5, ["BUSY_BUT_LIGHT", "COMPUTE_BOUND"]),
    "a false zero under MIG": (
        "#Entity GPUTL GRACT SMACT\n" + "GPU 0 0 0.98 0.9\n" * 5,
        ["COMPUTE_BOUND"],
    ),
    "hot, by dmon": (
        "# gpu gtemp sm pclk\n0 60 99 1900\n" + "0 88 99 1000\n" * 5,
        ["THROTTLED thermal", "COMPUTE_BOUND"],
    ),
}


@pytest.mark.parametrize("case", HEALTH)
def test_health(read, case):
    text, expected = HEALTH[case]
    assert said(read(text)) == expected


def vmstat(*rows):
    head = "procs ---memory--- -swap- --io-- -system- ---cpu--- -timestamp-\n"
    head += " r b swpd free buff cache si so bi bo in cs us sy id wa st UTC\n"
    return head + "".join(
        f" {r} {b} 0 9 9 9 {si} 0 500 0 1 1 {us} 2 {98 - us - wa} {wa} 0 2026-03-01 10:00:{at:02}\n"
        for at, (r, b, si, us, wa) in enumerate(rows)
    )


CALM, CPU, DISK, SWAP = (1, 0, 0, 10, 0), (9, 0, 0, 95, 0), (1, 4, 0, 9, 45), (1, 0, 9000, 9, 1)


@pytest.mark.parametrize(
    ("utils", "rows", "expected"),
    [
        ([25] * 9, [DISK] + [CPU] * 8, "CPU_CONTENTION"),
        ([25] * 9, [CPU] + [DISK] * 8, "HOST_PRESSURE io_wait"),
        ([25] * 9, [SWAP] * 9, "HOST_PRESSURE swap"),
        ([25] * 9, [CALM] * 9, "LOW_GPU_UTILIZATION"),
        ([99] * 9, [CPU] * 9, "COMPUTE_BOUND"),
        ([0] * 30 + [25] * 9, [DISK] * 30 + [CPU] * 9, "CPU_CONTENTION"),
    ],
)
def test_vmstat_tells_a_busy_cpu_from_a_storage_wait(read, utils, rows, expected):
    assert said(read(log(utils), vmstat(*rows)))[0] == expected


def test_vmstats_first_row_is_left_out(read):
    host = read(vmstat(DISK, CPU, CPU))["host"]
    assert (host["samples"], host["cpu_pct_mean"], host["io_wait_pct_mean"]) == (2, 97, 0)


TOPOLOGY = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\x1b[0m
GPU0\t X \tNV12\tSYS\tPXB\t0-15\t0
GPU1\tNV12\t X \tSYS\tPXB\t0-15\t0
GPU2\tSYS\tSYS\t X \tSYS\t16-31,48\t1
NIC0\tPXB\tPXB\tSYS\t X
"""


def test_topology(read):
    assert read(TOPOLOGY, CSV)["topology"] == {
        "links": {"0-1": "NV12", "0-2": "SYS", "1-2": "SYS"},
        "cpu_affinity": {"0": "0-15", "1": "0-15", "2": "16-31,48"},
    }


def test_the_exporter_s_names_with_units_read_as_its_older_ones(read):
    older = {
        "GPU_UTIL": 97,
        "FB_USED": 40960,
        "FB_TOTAL": 81920,
        "POWER_USAGE": 600,
        "SM_CLOCK": 1980,
        "MEM_CLOCK": 2619,
    }
    newer = {
        "GPU_UTIL_RATIO": 0.97,
        "FB_USED_BYTES": 40 << 30,
        "FB_CAPACITY_BYTES": 80 << 30,
        "BOARD_POWER_WATTS": 600,
        "SM_CLOCK_HERTZ": 1.98e9,
        "MEMORY_CLOCK_HERTZ": 2.619e9,
    }

    def gpu_in(metrics, energy, step):
        lines = (
            f'DCGM_FI_DEV_{name}{{gpu="0"}} {value} {1_780_000_000_000 + 1000 * at}\n'
            for at in range(10)
            for name, value in {**metrics, energy: step * at}.items()
        )
        return read("".join(lines))["gpus"][0]

    gpu = gpu_in(newer, "GPU_ENERGY_JOULES_TOTAL", 600)
    assert gpu["util_pct_mean"] == pytest.approx(97)
    assert gpu == pytest.approx(gpu_in(older, "TOTAL_ENERGY_CONSUMPTION", 600_000))


def test_a_value_too_large_for_a_float_is_garbled(read):
    summary = read(FORMS["exporter"] + 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} ' + "9" * 400 + "\n")
    assert means(summary) == MEANS


SAMPLES = {name: FORMS[name] for name in ("csv", "dmon", "dcgmi", "exporter", "table", "xml")}
SAMPLES |= {"vmstat": vmstat(CPU, DISK, CALM), "topology": TOPOLOGY, "no index": columns(CSV, 0, 2)}
SCRAPS = ["", "\n", ",", '"', "-", "-5", "1e999", "9" * 30, "N/A", "\0", "<", "²", ".", ":", " 0 "]


@pytest.mark.parametrize("name", SAMPLES)
@given(
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), st.sampled_from(SCRAPS)), max_size=5)
)
@settings(max_examples=60)
def test_any_damage_is_survived(read, name, edits):
    text = SAMPLES[name]
    for share, length, scrap in edits:
        at = int(share * len(text))
        text = text[:at] + scrap + text[at + length :]
    with contextlib.suppress(UnreadableError):
        for gpu in read(text)["gpus"]:
            assert 0 <= (gpu["util_pct_mean"] or 0) <= 101
