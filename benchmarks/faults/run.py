"""Plant faults, and see whether each tool names the cause, the line and the gain."""

import argparse
import statistics
import sys
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import tools
from cases import Answer, Case, all_cases

TARGETS = {"cause": 0.95, "line": 0.90, "forecast error": 0.10}
CLOSE_ERROR = 0.25


@dataclass(frozen=True)
class Rounds:
    """A fault's diagnosed runs, each followed by a run of its fix."""

    diagnosed: list[Answer]
    fixed_ms: list[float]

    @property
    def quickest(self) -> tuple[Answer, float]:
        """Neighbours only ever slow a run, so each side's quickest is its least disturbed."""
        answer = min(self.diagnosed, key=lambda answer: answer.step_ms)
        return answer, answer.step_ms / min(self.fixed_ms)

    @property
    def each(self) -> list[tuple[Answer, float]]:
        pairs = zip(self.diagnosed, self.fixed_ms, strict=True)
        return [(answer, answer.step_ms / fixed_ms) for answer, fixed_ms in pairs]


def take_turns(case: Case, first: Answer, rounds: int) -> Rounds:
    diagnosed, fixed_ms = [first], [tools.fixed_step_ms(case)]
    for _ in range(rounds - 1 if first.speedup else 0):
        diagnosed.append(tools.ask_whyidle(case, keep=None))
        fixed_ms.append(tools.fixed_step_ms(case))
    return Rounds(diagnosed, fixed_ms)


def forecast_error(answer: Answer, real: float) -> float:
    """A wrong or missing forecast counts: saying nothing is a forecast of no gain."""
    return abs((answer.speedup or 1) / real - 1)


def print_the_noise(timed: list[Rounds]) -> None:
    singly = [forecast_error(*pair) for rounds in timed for pair in rounds.each]
    repeats = [abs(a / b - 1) for rounds in timed for a, b in pairwise(rounds.fixed_ms)]
    if repeats:
        print(f"\nMedian error of every single pair of runs: {statistics.median(singly):.1%}")
        print(f"Median gap between two runs of one fixed job: {statistics.median(repeats):.1%}")


def print_how_forecasts_hold(timed: list[Rounds]) -> None:
    """Count the verdicts that have a figure. One with no range stands for 5% either way."""
    pairs = [rounds.quickest for rounds in timed if rounds.quickest[0].speedup]
    close = sum(forecast_error(answer, real) <= CLOSE_ERROR for answer, real in pairs)
    held = 0
    for answer, real in pairs:
        least, most = answer.speedup_range or (answer.speedup / 1.05, answer.speedup * 1.05)
        held += least <= real <= most
    print(f"\nOf {len(pairs)} forecasts, {close} are within 25%, and {held} ranges hold the truth.")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def score(
    answers: dict[Case, Answer], timed: list[Rounds]
) -> dict[str, tuple[int, int] | float | None]:
    faults = {case: answer for case, answer in answers.items() if case.kind}
    controls = [answer for case, answer in answers.items() if not case.kind]
    lined = {case: answer for case, answer in faults.items() if case.lines}
    errors = [forecast_error(*rounds.quickest) for rounds in timed]
    forecasts = any(answer.speedup for answer in faults.values())
    return {
        "cause": (sum(answer.names_the_cause for answer in faults.values()), len(faults)),
        "area": (sum(answer.names_the_area for answer in faults.values()), len(faults)),
        "line": (sum(answer.where in case.lines for case, answer in lined.items()), len(lined)),
        "false alarms": (sum(answer.warns for answer in controls), len(controls)),
        "forecast error": statistics.median(errors) if errors and forecasts else None,
    }


def shown(value: tuple[int, int] | float | None) -> str:
    if isinstance(value, tuple):
        return f"{value[0]} of {value[1]}"
    return "none" if value is None else f"{value:.1%}"


def meets_the_targets(scores: dict) -> bool:
    return (
        all(scores[name][0] >= TARGETS[name] * scores[name][1] for name in ("cause", "line"))
        and not scores["false alarms"][0]
        and (scores["forecast error"] or 0) <= TARGETS["forecast error"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the jobs whose names start so")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of each fault and its fix (default: 3)"
    )
    parser.add_argument("--peers", type=Path, metavar="BIN", help="holds traceml and train-doctor")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for whyidle's runs")
    options = parser.parse_args()
    askers = {"whyidle": partial(tools.ask_whyidle, keep=options.keep)}
    if options.peers:
        askers["TraceML"] = partial(tools.ask_traceml, peers=options.peers.absolute())
        askers["train-doctor"] = partial(tools.ask_train_doctor, peers=options.peers.absolute())

    answers, timed = {tool: {} for tool in askers}, []
    row("Job", "Planted", *askers, "Line", "Forecast", "Real")
    for case in all_cases():
        if not case.name.startswith(tuple(options.names or [""])):
            continue
        for tool, ask in reversed(askers.items()):  # whyidle last, next to the fixed runs.
            answers[tool][case] = ask(case)
        ours = answers["whyidle"][case]
        # A leak costs no time until memory runs out, so it has no speed-up to forecast.
        forecast, real = ours, None
        if case.kind not in (None, "MEMORY_CREEP") and options.rounds:
            timed.append(take_turns(case, ours, options.rounds))
            forecast, real = timed[-1].quickest
        row(
            case.name,
            " ".join(filter(None, (case.kind or "nothing", case.cause))),
            *(answers[tool][case].said for tool in askers),
            ("right" if ours.where in case.lines else f"wrong: {ours.where}") if case.lines else "",
            *(f"{x:.2f}" if x else "" for x in (forecast.speedup, real)),
        )

    scores = {tool: score(its, timed) for tool, its in answers.items()}
    print()
    row("Tool", *scores["whyidle"])
    for tool, its in scores.items():
        row(tool, *map(shown, its.values()))
    print_how_forecasts_hold(timed)
    print_the_noise(timed)
    return 0 if meets_the_targets(scores["whyidle"]) else 1


if __name__ == "__main__":
    sys.exit(main())
