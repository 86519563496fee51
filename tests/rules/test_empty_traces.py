"""A trace with no evidence of a model's work gets no verdict, least of all GPU_UNUSED."""

import contextlib
import sqlite3

import pytest
from support.traces import Job

from whyidle.errors import UnreadableError
from whyidle.pipeline import report_on


def job_with(name, category="cpu_op"):
    """Four steps on a machine with a GPU, and the sync with which the profiler stops."""
    job = Job()
    for _ in job.steps(4, marked=name is not None):
        with job.inside(name, category) if name else contextlib.nullcontext():
            job.spend(5000)
    job.call("cudaDeviceSynchronize")
    return job


def only_loading():
    job = job_with(None)
    loading = job.inside("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__")
    with loading, job.inside("aten::conv2d"):  # As a blur does.
        job.spend(5000)
    return job


@pytest.mark.parametrize(
    "job",
    [
        Job(),
        job_with(None),
        job_with("train.py(3): main", "python_function"),
        job_with("forward", "user_annotation"),
        job_with("Activity Buffer Request", "overhead"),
        job_with("aten::empty"),
        only_loading(),
    ],
)
def test_no_operator_and_no_kernel_is_no_evidence(job, tmp_path):
    for path in (job.save(tmp_path / "trace.json"), job.save_as_nsys(tmp_path / "trace.sqlite")):
        (finding,) = report_on(path)["findings"]
        assert finding["kind"] == "INCOMPLETE_DATA"
        assert "until the schedule is active" in finding["fix"]


def test_copies_alone_are_no_evidence_either(tmp_path):
    job = Job()
    for _ in range(20):
        job.copy("HtoD (Pageable -> Device)", 900, 1 << 20, blocks=True)
    (finding,) = report_on(job.save(tmp_path / "trace.json"))["findings"]
    assert finding["headline"] == "the model's work was not recorded."


def test_only_a_models_operators_show_that_it_ran_on_the_cpu(tmp_path):
    on_the_cpu = report_on(job_with("aten::addmm").save(tmp_path / "cpu.json"))["verdict"]
    assert (on_the_cpu["kind"], on_the_cpu["cause"]) == ("GPU_UNUSED", "model_on_cpu")
    job = job_with("aten::addmm")
    with job.inside("aten::cudnn_convolution"):
        job.spend(50)
    on_the_gpu = report_on(job.save(tmp_path / "gpu.json"))["verdict"]
    assert on_the_gpu["headline"] == "the GPU's work was not recorded."


def test_a_real_profile_of_nothing(tmp_path):
    import torch

    with torch.profiler.profile() as profiler:
        pass
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    assert report_on(tmp_path / "trace.json")["verdict"]["kind"] == "INCOMPLETE_DATA"


def test_another_programs_database_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        database.execute("CREATE TABLE runs (name)")
    with pytest.raises(UnreadableError, match="no export of Nsight Systems"):
        report_on(tmp_path / "runs.db")
