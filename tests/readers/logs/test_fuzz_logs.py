"""Damaged logs of monitors, and damaged exports of trackers."""

import pytest
import test_amd_logs
import test_logs
import test_tegrastats
import test_trackers
from support.fuzz import fuzz, with_an_odd_value
from support.long_logs import FORMATS, lines_of_a_log

TEXTS = {
    **{name: "".join(lines_of_a_log(name, 8, 2)) for name in FORMATS},
    "two nodes": "".join(lines_of_a_log("smi_csv", 8, 2, "pdsh")),
    **{f"NVIDIA's {name}": text for name, text in (test_logs.FORMS | test_logs.SAMPLES).items()},
    **{f"AMD's {name}": text for name, text in test_amd_logs.FORMS.items()},
    **{name: test_tegrastats.log(line) for name, line in test_tegrastats.MODULES.items()},
    **test_trackers.FORMS,
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_damaged_log(tmp_path, name):
    text = TEXTS[name]
    (tmp_path / "gpu.log").write_bytes(text if isinstance(text, bytes) else text.encode())
    fuzz(tmp_path / "gpu.log", 2)


@pytest.mark.parametrize(
    "name", ["history as records", "history as pandas' columns", "MLflow's API"]
)
def test_an_export_with_an_odd_value(tmp_path, name):
    (tmp_path / "export.json").write_text(test_trackers.FORMS[name])
    fuzz(tmp_path / "export.json", 4, with_an_odd_value)
