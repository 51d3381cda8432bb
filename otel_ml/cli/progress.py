"""A progress bar on stderr: redrawn in a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

_WIDTH = 40
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, max(total, 1), 0
        self._terminal = sys.stderr.isatty()
        self._drawn = self._began = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._drawn >= (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS):
            # The cursor goes back, so that a warning overwrites the bar instead of trailing it.
            self._draw(min(self._done / self._total, 0.99), "\r" if self._terminal else "\n")

    def part(self, amount: int) -> Callable[[float], None]:
        """For work worth `amount` from here on, which tells what share of it is done."""
        start = self._done
        return lambda share: self.advance(start + round(share * amount) - self._done)

    def finish(self) -> None:
        self._draw(1.0, "\n")

    def close(self) -> None:
        """Finish, unless the work was too short for a bar to appear."""
        if self._drawn != self._began:
            self.finish()

    def _draw(self, share: float, end: str) -> None:
        bar = "#" * int(share * _WIDTH)
        print(f"{self._label:8}[{bar:-<{_WIDTH}}] {share:4.0%}", end=end, file=sys.stderr, flush=True)
        self._drawn = time.monotonic()
