"""What is measured by the clock and not by the step: the heartbeat, the process, our cost and losses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from otel_ml import _cost
from otel_ml.telemetry import instruments, system
from otel_ml.telemetry.meters import Meter
from otel_ml.telemetry.pauses import GC_DURATION, Pauses
from otel_ml.telemetry.stamps import OTHER, now

if TYPE_CHECKING:
    from otel_ml.recording.recorder import Activity


class Vitals:
    def __init__(self) -> None:
        self._born, self._cost_before, self._cost = now(), _cost.total(), 0
        self._system, self._pauses = system.System(), Pauses()
        self._phases: dict[str, None] = {}

    def cost(self) -> float:
        """Our own CPU seconds. A thread that is just ending may be missed, and a counter must not fall."""
        self._cost = max(self._cost, _cost.total() - self._cost_before)
        return self._cost / 1e9

    def count_pauses(self, meters: Sequence[Meter]) -> None:
        if len(pauses := self._pauses.take()):
            for meter in meters:
                meter.record(GC_DURATION, (), pauses)

    def measure(
        self,
        meters: Sequence[Meter],
        activity: Activity | None,
        accelerators: Sequence[system.Accelerator],
        dropped: Mapping[str, int],
    ) -> None:
        """With no `activity` the run is over, and its age is 0: one that stays above that has died."""
        phase = activity.phase if activity else OTHER
        self._phases[phase] = None
        age = max(now() - max(activity.last_end, self._born), 1) / 1e9 if activity else 0.0
        observations: list[system.Observation] = [
            # A series that merely stopped would be found for five more minutes.
            *((instruments.STEP_AGE, (each,), age if each == phase else 0.0) for each in self._phases),
            # What was pruned is in bytes, and no reason for an alert.
            *((instruments.DROPPED, (signal,), n) for signal, n in dropped.items() if signal != "pruned"),
            (instruments.CPU_TIME, (), self.cost()),
            *self._system.observe(accelerators),
        ]
        for meter in meters:
            for observation in observations:
                meter.observe(*observation)

    def close(self) -> None:
        self._pauses.close()
        self._system.close()
