"""rocm-smi and amd-smi, written here in each layout that they have printed."""

import json

import pytest
from support.log_files import fix_of, gap_ids, means, report, said

MIB = 1 << 20
# Two GPUs, four times: utilization and watts.
POLLS = [((20, 100), (90, 250)), ((40, 120), (100, 270))] * 2
MEANS = [(4, 30, 110), (4, 95, 260)]
START_S = 1_772_359_200
DATE = "Sun Mar  1 10:00:0{at} UTC 2026\n"
END = "=" * 20 + " End of ROCm SMI Log " + "=" * 20 + "\n"
ROCM_5 = (
    "GPU  Temp (DieEdge)  AvgPwr  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%  \n",
    "{gpu}    61.0c    {watts}.0W   1700Mhz  1600Mhz  0%   auto  300.0W   50%   {util}%    \n",
    END,
)
ROCM_7 = (
    "Device  Node  IDs  Temp  Power  Partitions  SCLK    MCLK     Fan  Perf  PwrCap  VRAM%  GPU%\n"
    "     (DID,     GUID)  (Junction)  (Socket)  (Mem, Compute, ID)\n" + "=" * 80 + "\n",
    "{gpu}  2   0x74a1,   4254  61.0°C  {watts}.0W  NPS1, SPX, 0   1700Mhz  900Mhz  0%   auto  "
    "300.0W  50%    {util}%\n",
    END,
)
MONITOR = (
    "GPU  XCP  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   MEM%   ENC%   DEC%      VRAM_USAGE\n",
    "  {gpu}    0  {watts} W   61 °C  50 °C  1700 MHz  {util} %  7 %  N/A    0 %   32.0/ 64.0 GB\n",
)


def polls(head, row, tail="", readings=POLLS):
    return "".join(
        head.format(at=at)
        + "".join(
            row.format(gpu=gpu, util=util, watts=watts, at=at, unix_s=START_S + at)
            for gpu, (util, watts) in enumerate(poll)
        )
        + tail
        for at, poll in enumerate(readings)
    )


def rocm_json(poll):
    return {
        f"card{gpu}": {
            "Temperature (Sensor junction) (C)": "75.0",
            "Temperature (Sensor edge) (C)": "61.0",
            "sclk clock speed:": "(1700Mhz)",
            "sclk clock level:": "1",
            "Average Graphics Package Power (W)": f"{watts}.0",
            "GPU use (%)": str(util),
            "GFX Activity": "2469071528",
            "GPU memory use (%)": "7",
        }
        for gpu, (util, watts) in enumerate(poll)
    }


def amd_json(at, poll):
    return [
        {
            "gpu": gpu,
            "timestamp": START_S + at,
            "usage": {
                "gfx_activity": {"value": util, "unit": "%"},
                "umc_activity": {"value": 7, "unit": "%"},
                "vcn_activity": ["N/A", {"value": 0, "unit": "%"}],
            },
            "power": {"socket_power": {"value": watts, "unit": "W"}},
            "clock": {
                "gfx_0": {"clk": {"value": 1700, "unit": "MHz"}},
                "mem_0": {"clk": {"value": 900, "unit": "MHz"}},
            },
            "temperature": {"edge": "N/A", "hotspot": {"value": 61, "unit": "C"}},
        }
        for gpu, (util, watts) in enumerate(poll)
    ]


FORMS = {
    "ROCm 2, with a link and overdrive": polls(
        "GPU  Temp  AvgPwr   SCLK    MCLK    PCLK   Fan  Perf  PwrCap   SCLK OD   MCLK OD  GPU%\n",
        "{gpu}  61.0c  {watts}.0W  1700Mhz 945Mhz  8.0GT/s, x16 12.94% auto 300.0W 0% 0% {util}%\n",
    ),
    "ROCm 5": polls(*ROCM_5),
    "ROCm 6.0, with the model below": polls(
        "Device  [Model : Revision] Temp  Power  Partitions  SCLK  MCLK  Fan  Perf  PwrCap  VRAM%  "
        "GPU%\n        Name (20 chars)       (Edge)  (Avg)  (Mem, Compute)\n",
        "{gpu}  [0x0c34 : 0x02]  61.0°C  {watts}.0W  N/A, N/A  1700Mhz  1600Mhz  0%  auto  300.0W  "
        "50%   {util}%\n        Instinct MI210\n",
    ),
    "ROCm 7, among a job's prints": polls(ROCM_7[0], ROCM_7[1], END + "3 0.25 17W left\n"),
    "lines of separate calls": "".join(
        polls("", row, readings=[poll])
        for poll in POLLS
        for row in (
            "GPU[{gpu}]\t\t: GPU use (%): {util}\nGPU[{gpu}]\t\t: GFX Activity: 24690715\n",
            "GPU[{gpu}]\t\t: Current Socket Graphics Package Power (W): {watts}.0\n",
            "GPU[{gpu}]\t\t: Temperature (Sensor edge) (C): 61.0\n",
            "GPU[{gpu}]\t\t: sclk clock level: 1: (1700Mhz)\nGPU[{gpu}]\t\t: 2: 2700Mhz\n",
        )
    ),
    "rocm-smi --csv": polls(
        "device,Temperature (Sensor edge) (C),sclk clock speed:,sclk clock level:,"
        "Average Graphics Package Power (W),GPU use (%),GPU memory use (%)\n",
        "card{gpu},61.0,(1700Mhz),1,{watts}.0,{util},7\n",
        "\n",
    ),
    "rocm-smi --json": "".join(json.dumps(rocm_json(poll)) + "\n" for poll in POLLS),
    "rocm-smi --json, indented, under a warning": "".join(
        f"WARNING: low-power state\n{json.dumps(rocm_json(poll), indent=2)}\n" for poll in POLLS
    ),
    "amd-smi's table": polls(
        "| BDF                        GPU-Name | Mem-Uti   Temp   UEC       Power-Usage |\n"
        "| GPU  HIP-ID  OAM-ID  Partition-Mode | GFX-Uti    Fan               Mem-Usage |\n",
        "| 0000:0{gpu}:00.0    AMD Instinct MI300X | 7 %      61 °C   0       {watts}/300 W |\n"
        "|   {gpu}       0       2        SPX/NPS1 | {util} %       N/A       285/196288 MB |\n",
        "|    0    4711  python3      2.0 MB   1.2 GB   1.3 GB   12.0 % |\n",
    ),
    "monitor": polls(*MONITOR),
    "monitor of ROCm 6.2, with processes": polls(
        "GPU  POWER  GPU_TEMP  GFX_UTIL  GFX_CLOCK  MEM_UTIL  PCIE_REPLAY  VRAM_USED   PCIE_BW\n",
        "  {gpu}  {watts} W   61 °C   {util} %   1700 MHz   7 %    0    1235 MB  N/A Mb/s\n",
        "PROCESS INFO:\nGPU  NAME  PID  GTT_MEM  CPU_MEM  VRAM_MEM  MEM_USAGE  GFX  ENC\n"
        "  0  python  4711  2.0 MB  1.0 MB  1.2 GB  1.2 GB  0 ns  0 ns\n",
    ),
    "monitor -w": " TIMESTAMP  " + MONITOR[0] + polls("", "{unix_s}  " + MONITOR[1]),
    "monitor -w --csv": "timestamp,gpu,xcp,power_usage,hotspot_temperature,gfx_clk,gfx,mem\n"
    + polls("", "{unix_s},{gpu},0,{watts},61,1700,{util},7\n"),
    "metric -w": polls(
        "",
        "GPU: {gpu}\n    TIMESTAMP: {unix_s}\n    USAGE:\n        GFX_ACTIVITY: {util} %\n"
        "        UMC_ACTIVITY: 7 %\n        VCN_ACTIVITY: [0 %, 0 %]\n    POWER:\n"
        "        SOCKET_POWER: {watts} W\n        GFX_VOLTAGE: N/A mV\n    CLOCK:\n        GFX_0:\n"
        "            CLK: 1700 MHz\n        GFX_1:\n            CLK: 500 MHz\n    TEMPERATURE:\n"
        "        EDGE: N/A\n        HOTSPOT: 61 °C\n        MEM: 70 °C\n\n",
        "CPU: 0\n    POWER_METRICS:\n        SOCKET_POWER: 77 W\n",
    ),
    "metric -w --csv": polls(
        "timestamp,gpu,gfx_activity,umc_activity,vcn_activity,socket_power,gfx_0_clk,edge,hotspot,mem\n",
        '{unix_s},{gpu},{util},7,"[0, 0]",{watts},1700,N/A,61,70\n',
    ),
    "metric -w --json": "".join(
        json.dumps(amd_json(at, poll), indent=4) + "\n" for at, poll in enumerate(POLLS)
    ),
    "metric --json of ROCm 7, on one line": "".join(
        json.dumps({"gpu_data": amd_json(at, poll)}) + "\n" for at, poll in enumerate(POLLS)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_readings(tmp_path, form):
    summary = report(tmp_path, FORMS[form])
    assert means(summary) == MEANS
    assert [gpu["temperature_c_max"] for gpu in summary["gpus"]] == [61, 61]
    assert {gpu["sm_clock_mhz_mean"] for gpu in summary["gpus"]} <= {1700, None}
    assert said(summary) == ["MODERATE_GPU_UTILIZATION"]
    assert gap_ids(summary) == ["steps_and_lines"]
    if "-w" in form:
        assert summary["stages_s"]["total"] == 4


@pytest.mark.parametrize("form", FORMS)
def test_two_nodes_behind_prefixes_stay_apart(tmp_path, form):
    lines = FORMS[form].splitlines()
    text = "".join(f"node{node}: {line}\n" for line in lines for node in (0, 1))
    assert means(report(tmp_path, text)) == MEANS * 2


CSV_HEADER = "device,Average Graphics Package Power (W),GPU use (%)\n"
CSV_ROW = "card{gpu},{watts}.0,{util}\n"


@pytest.mark.parametrize(
    "text",
    [
        CSV_HEADER + polls("", "2026-03-01_10:00:0{at}\t" + CSV_ROW),
        CSV_HEADER + polls("", "{unix_s}," + CSV_ROW),
        "epoch," + CSV_HEADER + polls("", "{unix_s}," + CSV_ROW),
        polls("2026-03-01 10:00:0{at}," + CSV_HEADER, "2026-03-01 10:00:0{at}," + CSV_ROW),
        polls("=== 2026-03-01T10:00:0{at}Z ===\n" + CSV_HEADER, CSV_ROW),
    ],
    ids=["tab", "no heading", "heading", "every line", "above"],
)
def test_a_script_may_add_the_time_to_rocm_smi_s_csv(tmp_path, text):
    summary = report(tmp_path, text)
    assert means(summary) == MEANS
    assert summary["stages_s"]["total"] == 4


@pytest.mark.parametrize("headings", ["", "timestamp,hostname,"])
def test_a_script_s_hosts_stay_apart(tmp_path, headings):
    rows = "{unix_s},node-a," + CSV_ROW + "{unix_s},node-b," + CSV_ROW
    summary = report(tmp_path, headings + CSV_HEADER + polls("", rows))
    assert means(summary) == MEANS * 2
    assert [gpu["host"] for gpu in summary["gpus"]] == ["node-a", "node-a", "node-b", "node-b"]


def test_a_card_may_be_a_bare_number_but_a_job_s_print_is_none(tmp_path):
    assert means(report(tmp_path, CSV_HEADER + polls("", "{gpu},{watts},{util}\n"))) == MEANS
    assert means(report(tmp_path, polls(CSV_HEADER, CSV_ROW, "1,2,3\n"))) == MEANS


def test_a_person_s_own_csv_is_not_taken_for_amd_smi_s(tmp_path):
    text = "gpu,gpu_load,power_w,hotspot\n" + polls("", "{gpu},{util},{watts},70\n")
    assert means(report(tmp_path, text)) == MEANS


def test_one_die_of_an_mi250_is_not_held_to_the_power_of_both(tmp_path):
    def findings(cap_w):
        row = f"0  50.0c  110.0W  1700Mhz  1600Mhz  0%  auto  {cap_w}.0W  17%  100%\n"
        return said(report(tmp_path, (ROCM_5[0] + row) * 4))

    assert "BUSY_BUT_LIGHT" in findings(300)
    assert "BUSY_BUT_LIGHT" not in findings(560)


def test_dates_between_calls_give_the_time(tmp_path):
    summary = report(tmp_path, polls(DATE + ROCM_7[0], *ROCM_7[1:]))
    assert summary["stages_s"]["total"] == 4


def test_memory_is_read_in_its_unit_and_its_activity_is_not_its_use(tmp_path):
    in_bytes = (
        "GPU[0]\t\t: VRAM Total Memory (B): 68719476736\n"
        "GPU[0]\t\t: VRAM Total Used Memory (B): 34359738368\n"
    )
    for text in (FORMS["monitor"], in_bytes):
        gpu = report(tmp_path, text)["gpus"][0]
        assert (gpu["memory_used_bytes_max"], gpu["memory_total_bytes"]) == (32 << 30, 64 << 30)
    gpu = report(tmp_path, FORMS["amd-smi's table"])["gpus"][0]
    assert (gpu["name"], gpu["memory_used_bytes_max"]) == ("AMD Instinct MI300X", 285 * MIB)
    assert report(tmp_path, FORMS["rocm-smi --csv"])["gpus"][0]["memory_used_bytes_max"] is None


@pytest.mark.parametrize(
    ("form", "end"),
    [("ROCm 5", "10"), ("monitor", "32.0/ 6"), ("metric -w --json", '"value": 10')],
)
def test_a_last_reading_that_is_cut_short_is_left_out(tmp_path, form, end):
    text = FORMS[form]
    summary = report(tmp_path, text[: text.rindex(end) + len(end)])
    assert [gpu["samples"] for gpu in summary["gpus"]] == [4, 3]
    assert "unreadable_lines" in gap_ids(summary)


def test_one_snapshot_is_too_little_and_the_advice_is_amd_s(tmp_path):
    summary = report(tmp_path, polls(*ROCM_7, readings=POLLS[:1]))
    assert said(summary)[0] == "INCOMPLETE_DATA"
    assert "amd-smi monitor" in fix_of(summary)
    assert "nvidia" not in json.dumps(summary["findings"])


def test_readings_of_power_alone_do_not_make_a_snapshot_enough(tmp_path):
    power = polls("", "GPU[{gpu}]\t\t: Average Graphics Package Power (W): {watts}.0\n")
    assert (
        said(report(tmp_path, polls(*ROCM_7, readings=POLLS[:1]) + power))[0] == "INCOMPLETE_DATA"
    )


def test_an_apu_that_gives_no_utilization_is_not_idle_or_full(tmp_path):
    row = "  0  0  N/A  N/A  N/A  N/A  N/A  N/A  N/A  N/A  0.5/  0.5 GB\n"
    summary = report(tmp_path, MONITOR[0] + row * 5)
    assert said(summary) == ["INCOMPLETE_DATA"]
    assert "MIG" not in json.dumps(summary)


def test_a_cpu_s_idle_graphics_is_no_spare_gpu(tmp_path):
    rows = (
        "0  61.0c  280.0W  2500Mhz  1250Mhz  30%  auto  300.0W       80%  99%\n"
        "1  45.0c  19.1W   None     1000Mhz  0%   auto  Unsupported  3%   0%\n"
    )
    summary = report(tmp_path, (ROCM_5[0] + rows) * 4)
    assert means(summary) == [(4, 99, 280), (4, 0, 19.1)]
    assert said(summary) == ["COMPUTE_BOUND"]


def test_an_idle_card_that_holds_a_model_is_in_use(tmp_path):
    row = "{gpu}  40.0c  N/A  800Mhz  1600Mhz  0%  auto  0.0W  {watts}%  {util}%\n"
    holding = report(tmp_path, polls(ROCM_5[0], row, readings=[[(99, 60), (0, 60)]] * 4))
    assert said(holding) == ["LOW_GPU_UTILIZATION"]
    assert holding["gpus"][0]["power_limit_w"] is None
    empty = report(tmp_path, polls(ROCM_5[0], row, readings=[[(99, 60), (0, 0)]] * 4))
    assert "GPU_UNUSED spare_gpu" in said(empty)


def test_a_card_s_power_is_counted_once_among_its_partitions(tmp_path):
    row = ROCM_7[1].replace("NPS1, SPX, 0", "NPS4, CPX, {gpu}")
    summary = report(tmp_path, polls(ROCM_7[0], row, readings=[[(90, 280)] * 3] * 4))
    assert [gpu["power_w_mean"] for gpu in summary["gpus"]] == [280, None, None]


def clocks(busy_row):
    header = "GPU  POWER  PWR_CAP   GPU_T   GFX_CLK   GFX%\n"
    return header + "  0  180 W  750 W  47 °C  2100 MHz  0 %\n" + f"  0  {busy_row}  100 %\n" * 20


def test_a_hot_spot_of_90_degrees_at_the_power_cap_is_no_fault(tmp_path):
    summary = report(tmp_path, clocks("750 W  750 W  90 °C  1200 MHz"))
    assert said(summary) == ["COMPUTE_BOUND", "THROTTLED power"]
    assert "clocks_event_reasons" not in json.dumps(summary)
    assert (
        said(report(tmp_path, clocks("500 W  750 W  101 °C  1200 MHz")))[0] == "THROTTLED thermal"
    )
