"""Shows a live view: over the whole of a terminal, or else line by line."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Any, TextIO

from whyidle.model.live import View
from whyidle.render.live import render_line, render_screen
from whyidle.render.style import Style

# The other screen, no cursor, and no wrapping; and back.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Lines:
    """A line now and then, and at once when the verdict changes."""

    def __init__(self, stream: TextIO, every_s: float) -> None:
        self.is_stopped = False
        self._stream, self._every_s = stream, every_s
        self._due_s, self._said = 0.0, tuple[object, ...]()
        self._woken, self._waker = os.pipe()
        self._keyboard: int | None = None

    def shown(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def stop_on_signals(self) -> None:
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker)
        for number in _STOPS:
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def _stop(self, number: int, _frame: object) -> None:
        if self.is_stopped and number == signal.SIGINT:
            raise KeyboardInterrupt  # Reading a large run takes a while.
        self.is_stopped = True

    def show(self, view: View) -> None:
        news = view.report["verdict"]["kind"], view.report["status"], len(view.notices)
        if news != self._said or time.monotonic() >= self._due_s:
            self._said, self._due_s = news, time.monotonic() + self._every_s
            self._write(f"{time.strftime('%H:%M:%S')} {render_line(view)}\n")

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self.is_stopped |= isinstance(error, BrokenPipeError)  # As under `| head`.

    def wait(self, time_s: float) -> None:
        deadline = time.monotonic() + time_s
        while not self.is_stopped and (left_s := deadline - time.monotonic()) > 0:
            watched = [self._woken, *([] if self._keyboard is None else [self._keyboard])]
            for descriptor in select.select(watched, [], [], left_s)[0]:
                self._react(descriptor)

    def _react(self, descriptor: int) -> None:
        os.read(descriptor, 64)


class Screen(Lines):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream, 0)
        self._view: View | None = None
        self._modes: list[Any] = []
        self._is_entered = False

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        signal.signal(signal.SIGWINCH, lambda *_: None)
        signal.signal(signal.SIGTSTP, self._suspend)
        self._enter()
        try:
            yield
        finally:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            self._leave()

    def _enter(self) -> None:
        if self._is_entered or not _is_in_front(self._stream):
            return
        self._is_entered = True
        self._write(f"{_ENTER}\x1b[Hreading...")
        if sys.stdin and _is_in_front(sys.stdin):
            self._keyboard = sys.stdin.fileno()
            self._modes = termios.tcgetattr(self._keyboard)
            tty.setcbreak(self._keyboard)

    def _leave(self) -> None:
        if self._is_entered:
            self._write(_LEAVE)
        self._is_entered = False
        if self._keyboard is not None:
            with contextlib.suppress(termios.error):  # It has hung up.
                termios.tcsetattr(self._keyboard, termios.TCSAFLUSH, self._modes)
            self._keyboard = None

    def _suspend(self, *_: object) -> None:
        self._leave()
        os.kill(os.getpid(), signal.SIGSTOP)

    def show(self, view: View) -> None:
        self._view = view
        self._enter()
        if self._is_entered:
            width, height = os.get_terminal_size(self._stream.fileno())
            lines = render_screen(view, Style.of(self._stream), width or 80, height or 24)
            # Each line is cleared first: after a full one, that would take its last cell.
            self._write("\x1b[H" + "\r\n".join(f"\x1b[2K{line}" for line in lines))
            self._write("\r\n\x1b[J" if len(lines) < (height or 24) else "")

    def _react(self, descriptor: int) -> None:
        try:
            read = os.read(descriptor, 64)
        except OSError:
            read = b""
        if descriptor == self._keyboard:
            self.is_stopped |= b"q" in read.lower()
            self._keyboard = self._keyboard if read else None
        elif self._view:
            self.show(self._view)  # The window may have another size.


def _is_in_front(stream: TextIO) -> bool:
    try:
        return os.tcgetpgrp(stream.fileno()) == os.getpgrp()
    except OSError:
        return False


def display_on(stream: TextIO, line_every_s: float) -> Lines:
    can_draw = _is_in_front(stream) and os.environ.get("TERM", "dumb") != "dumb"
    return Screen(stream) if can_draw else Lines(stream, line_every_s)
