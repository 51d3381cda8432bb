"""Stop the job on a finding, if it asked for that: on its own thread, between two steps, and once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from otel_ml.telemetry.step import LOSS, Step

if TYPE_CHECKING:
    from otel_ml.diagnosis.finding import Finding
    from otel_ml.recording.lane import Lane


class Halt:
    def __init__(self, armed: bool) -> None:
        self.armed = armed
        self.due: Finding | None = None

    def is_urgent(self, step: Step) -> bool:
        """Whether the rules should see this step before its batch is full."""
        return bool(step.notes) or not math.isfinite(step.saved.get(LOSS, 0) + step.sums.get(LOSS, 0))

    def request(self, finding: Finding, lanes: Iterable[Lane]) -> None:
        """From any thread."""
        if self.armed:
            self.armed, self.due = False, finding
            for lane in lanes:
                lane.quiet_until = 0  # Takes a loop off its fast path, which has no place to stop.

    def now(self) -> None:
        from otel_ml.diagnosis.stopping import RunStopped

        finding, self.due = self.due, None
        if finding is not None:
            raise RunStopped(finding)
