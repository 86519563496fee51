"""The stages of `make gpu`, in order, and what stands in for each where there is no GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from catalogue import JOBS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Options:
    work: Path
    is_a_rehearsal: bool
    jobs: list[str]  # All of them, if there are none.


@dataclass(frozen=True)
class Command:
    title: str
    words: list[object]  # Python's arguments.
    limit_s: float
    test_report: Path | None = None  # If it runs pytest.


Stage = Callable[[Path, Options], list[Command]]


def script(name: str, limit_s: float) -> Stage:
    def commands(folder: Path, options: Options) -> list[Command]:
        flags = ["--rehearsal"] if options.is_a_rehearsal else []
        return [Command(name, [HERE / name, *flags], limit_s)]

    return commands


def jobs(folder: Path, options: Options) -> list[Command]:
    flags = ["--rehearsal"] if options.is_a_rehearsal else []
    return [
        Command(name, [HERE / "agreement.py", name, folder, *flags], job.limit_s)
        for name, job in JOBS.items()
        if name in (options.jobs or JOBS)
    ]


@dataclass(frozen=True)
class Tests:
    """The tests marked `gpu` in some files. They are named, so no other file's imports matter."""

    files: tuple[str, ...]
    limit_s: float
    stand_ins: str  # A -k expression: the same checks on the simulator or the CPU.
    workers: int = 0  # Tests that time nothing may share the card.

    def paths(self) -> list[Path]:
        return [path for name in self.files for path in ROOT.glob(f"tests/**/test_{name}.py")]

    def __call__(self, folder: Path, options: Options) -> list[Command]:
        report = folder / "tests.xml"
        pytest = ["-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
        pytest += self.paths()
        running = [*pytest, "-v", f"--basetemp={folder / 'runs'}", f"--junitxml={report}"]
        if not options.is_a_rehearsal:
            words = [*running, "-m", "gpu", "-n", self.workers]
            return [Command("tests", words, self.limit_s, report)]
        words = [*running, "-m", "not gpu", "-k", self.stand_ins, "-n", min(self.workers, 2)]
        return [
            Command("collecting the GPU's tests", [*pytest, "-m", "gpu", "--co", "-qq"], 30),
            Command("their stand-ins", words, self.limit_s, report),
        ]


def demo(folder: Path, options: Options) -> list[Command]:
    return [
        Command("doctor", ["-m", "whyidle", "doctor"], 20),
        Command("demo", ["-m", "whyidle", "demo", "--out", folder], 40),
    ]


def overhead(folder: Path, options: Options) -> list[Command]:
    words = [ROOT / "benchmarks/overhead.py", "--method", "turns", "--pairs", 2, "--turns", 10]
    return [Command("overhead.py", words, 500)]


STAGES: dict[str, Stage] = {
    "jobs": jobs,
    "calls": script("calls.py", 40),
    "events": script("events.py", 70),
    "window": script("window.py", 40),
    "harmless": Tests(
        ("harmless", "compare", "device_counts"), 120, "sim and not compile", workers=8
    ),
    "ranks": Tests(("gpu_ranks",), 170, "gloo"),
    "model": Tests(("model_on_a_device",), 90, "sim", workers=4),
    "trials": Tests(("tune",), 70, "switches_calls_and_copies"),
    "clock": Tests(
        ("device_clock", "device_causes", "machine", "profile", "doctor", "gpu_cards"),
        170,
        "only_exposed_time or matched_by_uuid or live_t4 or refused_card",
    ),
    "pipelines": Tests(("gpu_pipelines",), 120, "gloo"),
    "attach": Tests(("attach_on_a_gpu",), 70, "seen_to_idle"),
    "demo": demo,
    "overhead": overhead,
}
ON_REQUEST = ("overhead",)  # It takes the whole budget by itself.
