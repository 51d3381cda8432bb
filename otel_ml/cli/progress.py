"""A progress bar on stderr, for a person who waits at a terminal. It leaves no trace."""

from __future__ import annotations

import math
import os
import sys
import time

from otel_ml.cli import terminal

_REDRAW_SECONDS = 0.1


class Progress:
    """A context manager. Call it with the share of the work that is done."""

    def __init__(self, label: str) -> None:
        self._label, self._drawn = label, ""
        self._due = -math.inf if _is_wanted() else math.inf

    def __enter__(self) -> Progress:
        return self

    def __call__(self, share: float) -> None:
        if time.monotonic() >= self._due:
            share, room = min(share, 0.99), terminal.width() // 2
            self._draw(f"{self._label:8}[{'#' * int(share * room):-<{room}}] {share:4.0%}")
            self._due = time.monotonic() + _REDRAW_SECONDS

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._draw(" " * len(self._drawn))

    def _draw(self, line: str) -> None:
        """The cursor goes back, so that a warning overwrites the bar instead of trailing it."""
        print(line, end="\r", file=sys.stderr, flush=True)
        self._drawn = line


def _is_wanted() -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and sys.stderr is not None and sys.stderr.isatty()
