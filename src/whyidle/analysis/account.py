"""The account of one process: its steps, and where their time went."""

from __future__ import annotations

from dataclasses import dataclass

from whyidle import marks
from whyidle.analysis.causes import Causes, find_causes, with_hand_made_batches
from whyidle.analysis.ledger import Ledger
from whyidle.analysis.rounds import Rounds, find_rounds
from whyidle.analysis.steady import Steady, measure_steady
from whyidle.analysis.steps import BY_HAND, find_steps
from whyidle.analysis.turns import MODEL, Turns, find_turns
from whyidle.analysis.validation import find_validation
from whyidle.model.run import Process, Timeline


@dataclass(frozen=True)
class Account:
    process: Process
    count: int
    warmup_count: int
    late_compile_count: int
    found_by: str
    trains: bool
    on_device_clock: bool
    edges_unix_s: tuple[float, float, float]  # First step, end of warm-up, end of the last step.
    saw_modules: bool
    fed_by_a_thread: bool
    steps_on_other_threads: int
    work_outside_steps_s: float  # Loading and model calls before the first step or after the last.
    steady: Steady | None
    rounds: Rounds | None
    causes: Causes | None  # Known whenever `steady` is, unless the process is packed.


def with_causes(account: Account) -> Account:
    packed = account.process
    return (account_for(packed.unpacked()) or account) if packed.unpack else account


def trainer_of(process: Process) -> tuple[Timeline, Turns]:
    return _threads(process)[0]


def _threads(process: Process) -> list[tuple[Timeline, Turns]]:
    """The one that trains comes first."""
    found = [(timeline, find_turns(timeline)) for timeline in process.timelines]
    if len(found) > 1:
        found.sort(key=lambda pair: _claim_to_be_the_trainer(*pair), reverse=True)
    return found


def ledger_of(packed: Process) -> Ledger | None:
    process = packed.unpacked(with_causes=False)
    return _ledger(process, *trainer_of(process)) if process.timelines else None


def _ledger(process: Process, timeline: Timeline, turns: Turns) -> Ledger | None:
    validation = find_validation(timeline, turns, process.span_names)
    steps = find_steps(timeline, turns, validation)
    return Ledger(process, timeline, turns, steps, validation) if len(steps) else None


def account_for(given: Process) -> Account | None:
    """None if the process took no step."""
    if isinstance(given.digest, Account):
        return given.digest
    process = given.unpacked(with_causes=False)
    if not process.timelines:
        return None
    (timeline, turns), *others = _threads(process)
    ledger = _ledger(process, timeline, turns)
    if ledger is None:
        return None
    steps = ledger.steps
    edges = steps.edges[[0, ledger.warmup_count, -1]]
    first, warm, last = (process.unix_s(float(us)) for us in ledger.clock_us[edges])
    fed_by_a_thread = any(other.about(marks.INPUT).any() for other, _ in others)
    outside = timeline.activity != marks.OTHER
    outside[edges[0] : edges[-1]] = False
    steady = causes = None
    if ledger.steady_us:
        steady = measure_steady(ledger, process, fed_by_a_thread)
    if steady and not given.unpack:
        causes = find_causes(ledger, process, steady)
        steady = with_hand_made_batches(steady, causes)
    return Account(
        process=given,
        count=len(steps) + timeline.forgotten.steps,
        warmup_count=timeline.forgotten.warmup_steps or ledger.warmup_count,
        late_compile_count=ledger.late_compile_count,
        found_by=steps.found_by,
        trains=turns.train or steps.found_by == BY_HAND,
        on_device_clock=ledger.device is not None,
        edges_unix_s=(first, warm, last),
        saw_modules=bool(timeline.about(*MODEL).any()),
        fed_by_a_thread=fed_by_a_thread,
        steps_on_other_threads=sum(
            len(its.done)
            for other, its in others
            if its.found_by == steps.found_by and _runs_a_model(other) == _runs_a_model(timeline)
        ),
        work_outside_steps_s=float(ledger.duration_us[outside].sum() / 1e6),
        steady=steady,
        rounds=find_rounds(ledger, process) if process.world_size else None,
        causes=causes,
    )


def _runs_a_model(timeline: Timeline) -> bool:
    return bool((timeline.about(*MODEL) & timeline.has(marks.WEIGHTS)).any())


def _claim_to_be_the_trainer(timeline: Timeline, turns: Turns) -> tuple[int, ...]:
    return (
        bool(timeline.about(marks.STEP).any()),
        turns.train,
        _runs_a_model(timeline),
        turns.found_by != "fetches",
        len(turns.done),
        bool(timeline.about(marks.COLLECTIVE).any()),
    )
