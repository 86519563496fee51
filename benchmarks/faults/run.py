"""Plant faults, and see whether each tool names the cause, the line and the gain."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

import tools
from cases import Answer, Case, all_cases

TARGETS = {"cause": 0.95, "line": 0.90, "forecast error": 0.10}


def real_speedup(case: Case, diagnosed: Answer, runs: int) -> float:
    return diagnosed.step_ms / statistics.median(tools.fixed_step_ms(case) for _ in range(runs))


def forecast_error(answer: Answer, real: float) -> float:
    """A wrong or missing forecast counts: saying nothing is a forecast of no gain."""
    return abs((answer.speedup or 1) / real - 1)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def score(
    answers: dict[Case, Answer], speedups: dict[Case, float]
) -> dict[str, tuple[int, int] | float | None]:
    faults = {case: answer for case, answer in answers.items() if case.kind}
    controls = [answer for case, answer in answers.items() if not case.kind]
    lined = {case: answer for case, answer in faults.items() if case.lines}
    errors = [forecast_error(faults[case], real) for case, real in speedups.items()]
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
    parser.add_argument("--fixed-runs", type=int, default=3, help="of each job (default: 3)")
    parser.add_argument("--peers", type=Path, metavar="BIN", help="holds traceml and train-doctor")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for whyidle's runs")
    options = parser.parse_args()
    askers = {"whyidle": partial(tools.ask_whyidle, keep=options.keep)}
    if options.peers:
        askers["TraceML"] = partial(tools.ask_traceml, peers=options.peers.absolute())
        askers["train-doctor"] = partial(tools.ask_train_doctor, peers=options.peers.absolute())

    answers, speedups = {tool: {} for tool in askers}, {}
    row("Job", "Planted", *askers, "Line", "Forecast", "Real")
    for case in all_cases():
        if not case.name.startswith(tuple(options.names or [""])):
            continue
        for tool, ask in reversed(askers.items()):  # whyidle last, next to the fixed runs.
            answers[tool][case] = ask(case)
        ours = answers["whyidle"][case]
        # A leak costs no time until memory runs out, so it has no speed-up to forecast.
        if case.kind not in (None, "MEMORY_CREEP") and options.fixed_runs:
            speedups[case] = real_speedup(case, ours, options.fixed_runs)
        row(
            case.name,
            " ".join(filter(None, (case.kind or "nothing", case.cause))),
            *(answers[tool][case].said for tool in askers),
            ("right" if ours.where in case.lines else f"wrong: {ours.where}") if case.lines else "",
            *(f"{x:.2f}" if x else "" for x in (ours.speedup, speedups.get(case))),
        )

    scores = {tool: score(its, speedups) for tool, its in answers.items()}
    print()
    row("Tool", *scores["whyidle"])
    for tool, its in scores.items():
        row(tool, *map(shown, its.values()))
    return 0 if meets_the_targets(scores["whyidle"]) else 1


if __name__ == "__main__":
    sys.exit(main())
