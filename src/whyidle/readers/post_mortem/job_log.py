"""Finds the lines that tell how a job stopped, wherever they stand in its output.

Every pattern is searched for, so whatever Slurm, Ray or Kubernetes put in front does not matter.
"""

from __future__ import annotations

import re
from collections import deque
from dataclasses import replace

from whyidle.masking import masked_message
from whyidle.model.post_mortem import MAX_RANKS, Call, CodeLine, Event, JobLog, Sign
from whyidle.readers.logs.blocks import Block
from whyidle.readers.logs.lines import LONGEST_LINE_CHARS, lines_of, out_of_json
from whyidle.readers.post_mortem.going_on import GoingOn, since_new_year_s
from whyidle.readers.post_mortem.operations import operation_named
from whyidle.readers.post_mortem.watchdog import rejoined, watchdog_events

KEPT_EVENTS = 200_000  # The last ones. A rank that times out makes about five.
KEPT_FRAMES = 64
MAX_OPEN_TRACEBACKS = 4096

# A block with none of these is not split into lines.
_NEEDLES = (
    *(b"CCL(", b"atchdog", b"CCL work", b" signal", b"exitcode", b"Traceback (", b"Heartbeat"),
    *(b" from /", b"local_rank: ", b"failed collective"),
)
_OF_INTEREST = re.compile(
    r"Rank |CCL\(|Traceback \(|#\d|exitcode|closing signal|rank +: |host +: |Stack trace"
)
_WORLD_SIZES = {
    b"orld": rb"(?<![\w-])(?:global_)?[Ww]orld[ _-]?[Ss]ize['\"]?\s?(?:[=:]|\.{3,}| of)? *(\d+)",
    b"WORLD_SIZE": rb"(?<!\w)WORLD_SIZE['\"]?\s?[=:] ?['\"]?(\d+)",
    b"anks ": rb" n[Rr]anks (\d+) ",  # NCCL_DEBUG=INFO
    b"ank ": rb"[Rr]ank (?<![Ll]ocal.[Rr]ank )(?<![Nn]ode.[Rr]ank )\d+(?:/| of )(\d+)\b",
    b"MEMBER: ": rb"MEMBER: \d+/(\d+)",  # Lightning
    b"Num processes: ": rb"Num processes: (\d+)",  # Accelerate
}

# From torch 2.2, its own lines and uncaught exceptions begin with the global rank.
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,5})\]:")
_GLOBAL_RANK_BYTES = re.compile(_GLOBAL_RANK.pattern.encode())
_TIME = re.compile(r"\b[EWIF](\d{1,2})(\d\d) (\d\d):(\d\d):(\d\d(?:\.\d+)?)")
_STACK_FRAME = re.compile(r"#(\d{1,9}) (\S+) from (.{1,1024}):(\d{1,9})\s*$")
_TRACEBACK_FRAME = re.compile(r'File "([^"]{1,1024})", line (\d{1,9}), in (\S+)')
_RAISED = re.compile(r" ?([A-Za-z_][\w.]*)(?::\s*(.*)|\s*$)")
_UNRANKED_RAISED = re.compile(r"(?<![\w.])([A-Za-z_][\w.]*(?:Error|Exception)): (.*)")
_WAIT_TIMED_OUT = re.compile(
    r"Timed out waiting (\d{1,15})ms|setting up NCCL communicator.{0,500}?(?i:timeout|timed out)"
)
_FOLLOWS_FROM_A_PEER = re.compile(
    r"Dist(Backend|Network|Store)Error|Connection (closed|reset) by|pair closure|gloo/transport|"
    r"[NR]CCL (error|communicator was aborted)|Work[A-Z]{1,2}CCL\(|monitoredBarrier"
)
_WAS_STOPPED = re.compile(
    r"KeyboardInterrupt|SignalException|ChildFailedError|SystemExit|"
    r"killed by signal: (Terminated|Aborted)"
)
_STOPPED = re.compile(r"Sending process (\d{1,9}) closing signal")
_FIRST_FAILURE = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: \d+ \(pid: (\d{1,9})\)")
_SUMMARY_FIELD = re.compile(r"\b(host|rank|exitcode) +: (\S{1,255})(?: \((?:pid: (\d{1,9}))?)?")


class JobLogScanner:
    """Is fed a text in blocks, and keeps only its events."""

    def __init__(self) -> None:
        self._log = JobLog()
        self._events: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._tracebacks: dict[int | None, deque[CodeLine]] = {}  # Those still being printed.
        self._stack: Event | None = None
        self._failure = Event(Sign.EXITED)
        self._going_on = GoingOn()

    def finish(self) -> JobLog | None:
        """Return the log, or None if nothing in it tells of a rank that stopped."""
        self._log.events = list(self._events)
        self._log.ends_with_training = self._going_on.is_training()
        self._log.has_gone_on = self._going_on.has_gone_on(self._log.events)
        for event in self._events:
            if event.sign is Sign.TIMED_OUT or (event.rank, event.group_rank) != (None, None):
                return self._log
        return None

    def feed(self, block: Block) -> None:
        data = block.data
        self._note_the_world_size(block)
        if b"[rank" in block.outline:
            self._log.ranks.update(map(int, set(_GLOBAL_RANK_BYTES.findall(data))))
        if not self._tracebacks and not any(needle in block.outline for needle in _NEEDLES):
            self._going_on.add(data)
            return
        passed: list[str] = []  # The lines since the last failure.
        for line in rejoined(lines_of(data)):
            passed.append(line)
            if (self._tracebacks or _OF_INTEREST.search(line)) and self._is_a_failure(line):
                self._going_on.add("\n".join(passed[:-1]).encode(errors="replace"))
                self._going_on.note_a_failure()
                passed = []
        self._going_on.add("\n".join([*passed, ""]).encode(errors="replace"))

    def _is_a_failure(self, line: str) -> bool:
        """Read the line. A traceback with no rank may be of an error that was caught."""
        last = next(reversed(self._events), None)
        self._read_line(out_of_json(line[-LONGEST_LINE_CHARS:]))
        if not self._events or self._events[-1] is last:
            return False
        return self._events[-1].sign is not Sign.CRASHED or self._events[-1].rank is not None

    def _note_the_world_size(self, block: Block) -> None:
        for needle, pattern in _WORLD_SIZES.items():
            if needle in block.outline:
                sizes = [int(text) for text in re.findall(pattern, block.data) if len(text) < 7]
                sizes = [size for size in sizes if size <= MAX_RANKS]
                self._log.world_size = max([self._log.world_size or 0, *sizes]) or None

    def _read_line(self, line: str) -> None:
        # Two ranks' lines are often run together.
        unranked, *ranked = _GLOBAL_RANK.split(line)
        if unranked and (not ranked or "Rank " in unranked):
            self._read_text(unranked, None)
        for rank, text in zip(ranked[::2], ranked[1::2], strict=True):
            self._read_text(text, int(rank))

    def _read_text(self, text: str, rank: int | None) -> None:
        events = list(watchdog_events(text, rank, _time_s(text)))
        self._events += events
        if events and "x across cluster]" in text:
            self._log.hides_repeats = True
        if "Stack trace of the failed collective:" in text:
            self._stack = Event(Sign.STACK, rank)
            self._events.append(self._stack)
        elif "Traceback (most recent call last)" in text:
            # torch's logger puts its header before the traceback of an error that it caught.
            is_logged = rank is not None and _TIME.search(text.partition("Traceback")[0])
            if not is_logged and len(self._tracebacks) < MAX_OPEN_TRACEBACKS:
                self._tracebacks[rank] = deque(maxlen=KEPT_FRAMES)
        elif not self._read_stack_frame(text) and not self._read_torchrun(text):
            self._read_traceback(text, rank)

    def _read_stack_frame(self, text: str) -> bool:
        """Add a frame to the last stack, unless it is out of turn and so another rank's."""
        if self._stack is None:
            return False
        found = _STACK_FRAME.search(text)
        if found is None:
            return False
        frames = self._stack.call.frames
        if int(found[1]) == len(frames) < KEPT_FRAMES:
            self._stack.call = Call(frames=(*frames, CodeLine(found[3], int(found[4]), found[2])))
        else:
            self._stack = None
        return True

    def _read_torchrun(self, text: str) -> bool:
        stopped = _STOPPED.search(text)
        if stopped:
            self._events.append(Event(Sign.STOPPED, pid=int(stopped[1]), at_s=_time_s(text)))
            return True
        first = _FIRST_FAILURE.search(text)
        if first:
            exited = Event(Sign.EXITED, exit_code=int(first[1]), pid=int(first[2]))
            self._events.append(replace(exited, at_s=_time_s(text)))
            return True
        found = _SUMMARY_FIELD.search(text)
        if found is None:
            return False
        if found[1] == "host":
            self._failure = Event(Sign.EXITED, host=found[2])
        elif found[1] == "rank" and "local_rank" in text and re.fullmatch(r"\d{1,5}", found[2]):
            self._failure.rank = int(found[2])
        elif found[3] and re.fullmatch(r"-?\d{1,3}", found[2]):
            self._events.append(replace(self._failure, exit_code=int(found[2]), pid=int(found[3])))
            self._failure = Event(Sign.EXITED)
        return True

    def _read_traceback(self, text: str, rank: int | None) -> None:
        traceback = self._tracebacks.get(rank)
        if traceback is None:
            return
        frame = _TRACEBACK_FRAME.search(text)
        if frame:
            traceback.appendleft(CodeLine(frame[1], int(frame[2]), frame[3]))
            return
        if rank is None:
            raised = _UNRANKED_RAISED.search(text)
        else:
            raised = _RAISED.match(text)
        if raised is None:
            return
        del self._tracebacks[rank]
        if not _WAS_STOPPED.search(text):
            self._events.append(_raised(raised, rank, tuple(traceback)))


def _raised(raised: re.Match[str], rank: int | None, frames: tuple[CodeLine, ...]) -> Event:
    """Return an exception as a failed wait for other ranks, or as the rank's own error."""
    call = Call(frames=frames)
    timed_out = _WAIT_TIMED_OUT.search(raised.string)
    if not timed_out and not _FOLLOWS_FROM_A_PEER.search(raised.string):
        message = masked_message(raised[2] or "")
        error = ": ".join(filter(None, (raised[1].rpartition(".")[2], message)))
        return Event(Sign.CRASHED, rank, call=call, error=error.strip())
    if frames and frames[0].file.endswith("distributed_c10d.py"):
        call = replace(call, operation=operation_named(frames[0].function))
    if not timed_out:
        return Event(Sign.FAILED_CALL, rank, call=call)
    if timed_out[1]:
        call = replace(call, timeout_s=int(timed_out[1]) / 1e3)
    return Event(Sign.TIMED_OUT, rank, call=call)


def _time_s(text: str) -> float | None:
    found = _TIME.search(text)
    if found is None:
        return None
    return since_new_year_s(found.groups())
