"""MFU from a log's tensor activity and clocks."""

import pytest

from whyidle.pipeline import report_on

H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def model(tmp_path):
    def of(card, *readings):
        """Each reading is one scrape of dcgm-exporter: utilization, tensor activity and MHz."""
        labels = f'{{gpu="0",UUID="GPU-1",modelName="{card}"}}'
        fields = ("DEV_GPU_UTIL", "PROF_PIPE_TENSOR_ACTIVE", "DEV_SM_CLOCK")
        path = tmp_path / "dcgm.prom"
        path.write_text(
            "".join(
                f"DCGM_FI_{field}{labels} {value}\n"
                for reading in readings
                for field, value in zip(fields, reading, strict=False)
            )
        )
        return report_on(path)["model"]

    return of


def test_each_reading_is_weighed_by_its_own_clock(model):
    idle = [(0, 0, 345)] * 4
    estimated = model(H100, *idle, *[(99, 0.8, 1464), (99, 0.1, 1830)] * 3, *idle)
    assert estimated["mfu_pct"] == pytest.approx((64 + 10) / 2)
    assert estimated["flops_basis"] == "estimated"
    assert estimated["flops_per_step"] is None
    assert model("NVIDIA A100-SXM4-80GB", *[(99, 0.5, 1410)] * 3)["mfu_pct"] == 50


@pytest.mark.parametrize(
    ("card", "readings"),
    [
        ("NVIDIA A10G", [(99, 0.5, 1700)] * 5),  # Not an A10.
        (H100, [(99, 0.5)] * 5),
        (H100, [(99, 0.5, 1830)] * 2),
        (H100, [(99, 0, 1830)] * 5),  # Its products may be float32, on the other cores.
    ],
)
def test_too_little_gives_no_estimate(model, card, readings):
    assert model(card, *readings) is None
