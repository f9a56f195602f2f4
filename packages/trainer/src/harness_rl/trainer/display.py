"""What the terminal shows: a live line, or plain lines where nobody is watching."""

import threading
import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

_console = Console(highlight=False, soft_wrap=True, markup=False, emoji=False)
_QUIET_SECONDS = 30


def say(text: str) -> None:
    _console.print(text)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{seconds:02d}s"


class Progress:
    """Counts towards `total`, or for `minutes` at most. `status` gives what else is happening at the moment."""

    def __init__(
        self, title: str, total: int, done: int = 0, status: Callable[[], str] = str, minutes: float | None = None
    ) -> None:
        self._title, self._total, self._status, self._minutes = title, total, status, minutes
        self.done = self._first = done
        self._note = ""
        self._started = self._advanced = self._printed = time.monotonic()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._live = Live(console=_console, get_renderable=lambda: Text(self.line()), transient=True)
        if _console.is_terminal:
            self._live.start()
        else:
            threading.Thread(target=self._keep_talking, daemon=True).start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._closed.set()
        self._live.stop()
        if error is None:
            took = clock(time.monotonic() - self._started)
            say(f"{self._title} {self.done}/{self._total} in {took}  {self._note}".rstrip())

    def advance(self, note: str = "", *, keep: bool = False) -> None:
        """With `keep`, the line stays on the screen."""
        self.done, self._note, self._advanced = self.done + 1, note, time.monotonic()
        if keep:
            self._print()

    def line(self) -> str:
        parts = [f"{self._title} {self.done}/{self._total}", self._note, self._status()]
        if self._first < self.done < self._total:
            pace = (self._advanced - self._started) / (self.done - self._first)
            left = pace * (self._total - self.done) - min(time.monotonic() - self._advanced, pace)
            if self._minutes:
                left = min(left, max(0, self._started + 60 * self._minutes - time.monotonic()))
            parts.append(f"{clock(left)} left")
        return "  ".join(filter(None, parts))

    def _print(self) -> None:
        self._printed = time.monotonic()
        say(self.line())

    def _keep_talking(self) -> None:
        while not self._closed.wait(1):
            if time.monotonic() - self._printed > _QUIET_SECONDS:
                self._print()
