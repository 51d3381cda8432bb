"""Global step numbers, for steps that arrive out of order and with gaps."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from otel_ml.collections import ModeKeys


class Numbering:
    """Gives every step of every mode its own global number, and the same one each time it is asked.

    Steps that were skipped over keep their places, since the other signal may yet bring them.
    """

    def __init__(self) -> None:
        self.total = 0
        self.counts: dict[ModeKeys, int] = defaultdict(int)
        # Where a mode resumes after another: the step, and how far ahead global numbers are from there.
        self._stretches: dict[ModeKeys, list[tuple[int, int]]] = defaultdict(list)

    def global_step(self, mode: ModeKeys, step: int) -> int:
        stretches, count = self._stretches[mode], self.counts[mode]
        if step >= count:
            ahead = self.total - count
            if not stretches or stretches[-1][1] != ahead:
                stretches.append((count, ahead))
            self.counts[mode], self.total = step + 1, step + 1 + ahead
        return step + stretches[bisect_right(stretches, step, key=lambda stretch: stretch[0]) - 1][1]

    def fresh(self) -> int:
        """A global step that belongs to no mode."""
        self.total += 1
        return self.total - 1
