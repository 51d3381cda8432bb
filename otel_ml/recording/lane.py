"""One mode's steps: their numbers, and which of them are due for tensors."""

from __future__ import annotations

import itertools
import math

from otel_ml.collections import SaveConfigMode
from otel_ml.collections.save_config import EVIDENCE_INTERVAL
from otel_ml.recording.budget import SUMMARY_INTERVAL
from otel_ml.telemetry.step import Step

# A schedule is named after its collection. These two have names that no collection can have.
RUN = ""  # The user's `save_interval`, or else the budget's.
CHOSEN = "\0"  # For what is saved raw with no interval given. The user asked for it, so it is not thinned.
# Not a schedule, but due beside them: with several ranks, the train steps whose weights are fingerprinted.
FINGERPRINT = "\0\0"
EVIDENCE = "\0\0\0"  # Likewise: the summarised steps on which activations and updates are sampled.

_EARLY_STEPS = frozenset({0, 2, 10})  # So that a short run shows a trend.
# Fingerprints go with the summaries. These further ones let a short run show when its ranks drifted apart.
_EARLY_FINGERPRINTS = frozenset({0, 2, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100, 125, 150, 200, 250, 350})
_EARLY_EVIDENCE = 20  # Steps in which it is never thinned.
_NOT_DUE: frozenset[str] = frozenset()


class Lane:
    def __init__(
        self, mode: str, schedules: dict[str, SaveConfigMode | None], fingerprinted: bool = False
    ) -> None:
        """None stands for the default schedule."""
        self.mode, self._schedules = mode, schedules
        self._fingerprinted = fingerprinted
        self.paced = schedules[RUN] is None
        self.by_hand = False  # This mode's steps are marked, so they are not looked for.
        self.by_user = False  # And not only for as long as a framework's loop runs.
        self._claims = 0
        self.first = 0  # Where a resumed training began.
        self._take_number = itertools.count().__next__  # Atomic, unlike `+= 1`.
        self.upcoming = 0
        self.finished: list[Step | bytes] = []
        self.set_interval(SUMMARY_INTERVAL)

    def claim(self) -> None:
        self._claims, self.by_hand = self._claims + 1, True

    def release(self) -> None:
        self._claims -= 1
        self.by_hand = self.by_user or self._claims > 0

    def skip_to(self, number: int) -> None:
        if number > self.upcoming:
            self.first = self.first if self.upcoming > self.first else number
            self._count_from(number)
            self.set_interval(self.interval)

    def give_back(self, number: int) -> None:
        if self.upcoming == number + 1:
            self._count_from(number)

    def _count_from(self, number: int) -> None:
        self._take_number, self.upcoming, self.quiet_until = itertools.count(number).__next__, number, 0

    def set_interval(self, interval: int) -> None:
        """The budget's interval. It applies only if the user set none."""
        self.interval = interval
        strides, listed = [], set()
        for key, schedule in self._schedules.items():
            strides.append(schedule.save_interval if schedule else self._default_interval(key))
            listed |= set(schedule.save_steps if schedule else (self.first + each for each in _EARLY_STEPS))
        if self._fingerprinted:
            listed |= {self.first + each for each in _EARLY_FINGERPRINTS}
        # A step can be due only if it is listed or a multiple of the stride: the hot path's quick test.
        self.stride, self.listed = math.gcd(*strides), frozenset(listed)
        self.quiet_until = 0  # No step from `upcoming` to just below this is due.

    def number(self, step: Step) -> bool:
        """Make `step` this mode's next, and say whether it is due."""
        step.mode = self.mode
        step.number = number = self._take_number()
        self.upcoming = number + 1
        if number % self.stride and number not in self.listed:
            return False
        step.due = self.due(number)
        return bool(step.due)

    def take_numbers(self, count: int) -> list[int]:
        """For steps that were known not to be due."""
        numbers = list(itertools.islice(iter(self._take_number, None), count))
        self.upcoming = numbers[-1] + 1
        return numbers

    def look_ahead(self) -> None:
        first = self.upcoming
        self.quiet_until = min(
            [first + -first % self.stride, *(each for each in self.listed if each >= first)]
        )

    def due(self, number: int) -> frozenset[str]:
        """The schedules that pick this step."""
        if number % self.stride and number not in self.listed:
            return _NOT_DUE
        due = {key for key, schedule in self._schedules.items() if self._picks(key, schedule, number)}
        if self._fingerprinted and (RUN in due or number - self.first in _EARLY_FINGERPRINTS):
            due.add(FINGERPRINT)
        if RUN in due and self._wants_evidence(number):
            due.add(EVIDENCE)
        return frozenset(due)

    def was_missed(self, key: str, last_read: int | None, number: int) -> bool:
        """Whether a default schedule has had a step due since a tensor was last read."""
        interval = self._default_interval(key)
        return self._schedules[key] is None and (
            last_read is None or last_read // interval < number // interval
        )

    def _picks(self, key: str, schedule: SaveConfigMode | None, number: int) -> bool:
        if schedule is not None:
            return schedule.should_save_step(number)
        return number - self.first in _EARLY_STEPS or number % self._default_interval(key) == 0

    def _wants_evidence(self, number: int) -> bool:
        """Of a step that is summarised."""
        schedule = self._schedules[RUN]
        return (
            schedule is None
            or number - self.first < _EARLY_EVIDENCE
            or number in schedule.save_steps
            or number % EVIDENCE_INTERVAL < schedule.save_interval
        )

    def _default_interval(self, key: str) -> int:
        return self.interval if key == RUN else SUMMARY_INTERVAL
