import subprocess
from pathlib import Path

import pytest
from hypothesis import settings
from support.jobs import Project, environment
from support.scripts import Scripts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def scripts():
    server = Scripts(environment())
    yield server
    server.close()


@pytest.fixture
def virtual(scripts, project):
    """Runs a script on a clock that only it moves, with a stack sample every millisecond."""
    return lambda *parts: scripts.run(project, parts, virtual=True)


@pytest.fixture
def real(scripts, project):
    return lambda *parts: scripts.run(project, parts, virtual=False)


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """The environment in which nvidia-ml-py loads the stand-in."""
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).parent / "support" / "nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}
