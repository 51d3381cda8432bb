"""Where a loop's passes are, and so which steps they may turn out to be.

A pass moves through up to four places, and is a step when it leaves:

    work     the pass under way
    held     passes that ended with no backward: inference, unless a backward pass claims them
    pending  passes with a backward, waiting for their update
    done     an updated step, which another optimizer may yet join
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from otel_ml.recording.passes import Habits, Model, Pass, Source
from otel_ml.telemetry.stamps import BACKWARD, FORWARD, OPTIMIZER
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look
    from otel_ml.recording.profiling import Marker
    from otel_ml.recording.recorder import Recorder
    from otel_ml.telemetry.doorway import Doorway


class Places:
    """A tensor must be read before its pass's mode and number are sure, so `look` allows for each outcome."""

    def __init__(self, recorder: Recorder, habits: Habits, host: Step | None = None) -> None:
        self.recorder, self.habits, self._host = recorder, habits, host
        self._train_lane = recorder.lane(TRAIN)
        self.work: Pass | None = None
        self.pending: list[Pass] = []
        self.done: Pass | None = None
        self.latest: Pass | None = None
        self.updating = False
        self.replaying = False  # It is being told of what is past, perhaps on another thread.
        self.boundaries = 0  # How many steps have ended.
        self.open_phases: list[tuple[int, int, int]] = []  # Marked by hand: code, start, `boundaries`.
        self._held: list[Pass] = []
        self._between: Pass | None = None  # Phases that came after a pass, and may be the next one's.
        self._moves = 0
        self.update_starts = 0

        # What the program is inside of, for the heartbeat and for the application's spans.
        self.waits_for = 0  # A phase's code.
        self.waits_since = 0
        self.waits_on: Source | None = None
        self.ahead: Step | None = None  # Stands in for the pass that a batch on its way will begin.
        self.doorway: Doorway | None = None
        self.marker: Marker | None = None  # In a profiler.

    @property
    def phase(self) -> int | None:
        for code, _, boundaries in self.open_phases[-1:]:
            if self.boundaries - boundaries <= 1:  # One that was put around whole steps is no phase of one.
                return code
        return self.waits_for or (OPTIMIZER if self.updating else None)

    @property
    def is_in_a_call(self) -> bool:
        """Of a model or of `backward`, which the latest pass has yet to be stamped with."""
        return self.waits_for in (FORWARD, BACKWARD)

    @property
    def held(self) -> list[Pass]:
        """A copy, for another thread."""
        return self._held[:]

    @property
    def last_end(self) -> int:
        """Of the steps that are over, but not yet handed to the recorder."""
        done, held = self.done, [each for each in self._held[-1:] if not each.learns]
        return max(0 if done is None else done.updated_at, *(each.end for each in held), 0)

    def steps_before(self, piece: Step, mode: str) -> int:
        """How many of them are likely to be of `mode`, and numbered before the step that `piece` is of."""
        if mode == TRAIN:
            return int(self.done is not None and self.done is not piece)
        return len(self._held)

    def look(self, work: Pass, *, first_of_step: bool = False, after_done: bool = False) -> Look:
        """With `first_of_step`, only steps that would begin with this pass; with `after_done`, not `done`."""
        host, training = self._host, work.learns or work.trains or self.updating
        if host is None and training:
            lane = self._train_lane
            if lane.upcoming + len(self.pending) + 1 < lane.quiet_until:
                return ()  # The usual answer, and on the hot path.
            lane.look_ahead()
        look = []
        if host is not None:
            if host.due and not (first_of_step or after_done):
                look.append((host.mode, host.due))
            if host.mode != TRAIN or not work.resting:
                return look
        modes: tuple[str, ...] = (TRAIN,)
        if not training:
            verdict = self.habits.verdicts.get(work.site)
            modes = (verdict,) if verdict else (TRAIN, EVAL, PREDICT)
        for mode in modes:
            lane = self.recorder.lane(mode)
            if not lane.by_hand:
                offsets = self._train_offsets(work, first_of_step) if mode == TRAIN else {0, len(self._held)}
                for ahead in offsets - {0} if after_done else offsets:
                    if due := lane.due(lane.upcoming + ahead):
                        look.append((mode, due))
        return look

    def quiet_rounds(self, step: Pass) -> int:
        """If `step` was as plain as can be, with nothing left undecided: how many more need no tensors."""
        lane = self._train_lane
        undecided = self.work or self.pending or self._held or self._between or self.open_phases
        fed_once = step.source is None or (step.fed and step.fetches == 1)
        plain = len(step.models) == 1 and step.learns and step.trains and fed_once and len(step.updaters) == 1
        if undecided or not plain or self.habits.micro_batches > 1 or lane.by_hand or self.recorder.nesting:
            return 0
        if (halt := self.recorder.halt).due or (halt.armed and halt.is_urgent(step)):
            return 0  # On the fast path, the rules would not see it until the next summarised step.
        lane.look_ahead()
        return lane.quiet_until - lane.upcoming - 3

    def likely_mode(self, work: Pass) -> str:
        if work.models and not (work.learns or work.trains):
            return self.habits.verdicts.get(work.site, EVAL)
        return TRAIN

    def ran_before(self, model: Model) -> bool:
        """Whether `model` has run in a pass that the current one may share a step with."""
        earlier = (self.done, *self.pending[-2:], *[each for each in self._held[-1:] if each.learns])
        return any(each is not None and model in each.models for each in earlier)

    def _train_offsets(self, work: Pass, first_of_step: bool) -> set[int]:
        after_done = int(self.done is not None)
        earlier = len(self.pending) - (bool(self.pending) and self.pending[-1] is work)
        offsets = set() if first_of_step else {0, after_done}
        if first_of_step and self._held and self._held[-1].learns:
            return offsets
        if not earlier or not (self.updating or self.habits.driven(work)) or self._moves:
            offsets.add(after_done + earlier)
        return offsets
