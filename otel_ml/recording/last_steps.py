"""The last few steps of each mode, kept so that a bad end can be traced in full whatever the budget chose."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from otel_ml.recording.picking import Mask
from otel_ml.telemetry.rows import pack, unpack
from otel_ml.telemetry.step import Step

KEPT = 32


class LastSteps:
    def __init__(self) -> None:
        self._untraced: dict[str, deque[Step | bytes | None]] = {}  # None for one that was traced.

    def keep(self, mode: str, steps: Sequence[Step | bytes], traced: Mask) -> None:
        kept = self._untraced.setdefault(mode, deque(maxlen=KEPT))
        last = zip(steps[-KEPT:], traced[-KEPT:].tolist(), strict=True)
        kept.extend(None if done else _bare(step) for step, done in last)

    def take(self) -> list[Step]:
        """Those that have no trace yet."""
        by_mode, self._untraced = self._untraced, {}
        return [
            unpack(step, mode) if isinstance(step, bytes) else step
            for mode, kept in by_mode.items()
            for step in kept
            if step is not None
        ]


def _bare(step: Step | bytes) -> Step | bytes:
    """What its spans need. The step itself may hold on to the program's objects."""
    if isinstance(step, bytes):
        return step
    bare = unpack(pack(step), step.mode)
    bare.scalars, bare.skipped = step.scalars, step.skipped
    bare.caller, bare.nests = step.caller, step.nests
    bare.error, bare.failed_in = step.error, step.failed_phase()
    return bare
