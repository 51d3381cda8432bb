"""A run as the program sees it: what adapters report to, and the steps and phases that are marked in it."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from otel_ml._faults import warn_once
from otel_ml.recording import active
from otel_ml.recording.components.steps import adopt
from otel_ml.recording.loop import Loop
from otel_ml.recording.loops import Loops
from otel_ml.recording.options import Options
from otel_ml.recording.passes import Pass, Source
from otel_ml.recording.profiling import Marker, Profiling
from otel_ml.recording.recorder import Activity, Recorder
from otel_ml.recording.saving import Saving
from otel_ml.telemetry.stamps import OTHER, PAUSE, PHASE_NAMES, WAIT, innermost_open, now
from otel_ml.telemetry.step import Step

if TYPE_CHECKING:
    from otel_ml.recording.streaks import Streak
    from otel_ml.telemetry.doorway import Doorway

_current, _make_current = active.step.get, active.step.set

Store = Callable[[Step, float], None]


class MarkedStep(Step):
    """A step that the user, or a framework that runs its own loop, marked. It has ended once `end` is set."""

    loop: Loop | None = None  # What adapters see inside it.
    doorway: Doorway | None = None
    marker: Marker | None = None  # In a profiler.
    streak: Streak | None = None  # It stands for each of that one's steps in turn.
    exclusive = False  # Its framework is built on another, whose adapter keeps out of it.
    iterating = False  # It was begun by `steps`, which cannot always tell when its loop was left.
    fetching = False  # It has no batch yet, and so no number.
    phase_error: type[BaseException] | None = None  # What the last phase to fail failed with.

    def __init__(self, run: Run, outer: MarkedStep | None) -> None:
        self.run = run
        self.outer = outer  # What was current before it.
        self.thread = get_ident()
        self.stamps = []
        self.end = 0
        self.start = now()


class Run:
    def __init__(self, options: Options) -> None:
        self.recorder = Recorder(options, self)
        self.components = self.recorder.components
        self.loops = Loops(self.recorder)
        self.profiling = Profiling(self.recorder, self._likely_frameworks)
        self.streaks: set[Streak] = set()
        self.closed = False
        # Set by an adapter: whether the code that runs is being compiled.
        self.is_traced: Callable[[], bool] | None = None
        # Adapters add to this: functions that read their framework's scalars without waiting for a device.
        self.scalar_readers: list[Callable[[Step, Any, Store], bool]] = []
        saving = Saving(self)
        self.save_scalar, self.save_tensor = saving.save_scalar, saving.save_tensor
        self._last_source: Source | None = None
        self.newest: MarkedStep | None = None  # Of any thread or task.

    def loop(self) -> Loop:
        """Where an adapter reports what it sees."""
        step = self.current()
        if step is None:
            return self.loops.thread.loop or self.loops.of_thread()
        if step.loop is None:
            step.loop = Loop(self.recorder, self.loops.habits, step)
        return step.loop

    def current(self) -> MarkedStep | None:
        step = _current()
        return step if step is not None and not step.end and step.run is self else None

    def begin(self, mode: str, iterating: bool = False, driven: bool = False) -> MarkedStep | None:
        """None inside a step of the same mode, so that nothing counts twice.

        It is `iterating` if `steps` begins it, and `driven` if a `Driver` does.
        """
        if self.is_traced is not None and not driven and self.is_traced():
            warn_once("traced step", "a step that is marked inside a compiled function is not recorded")
            return None
        recorder, loop, outer = self.recorder, self.loops.thread.loop, _current()
        if outer is not None and outer.streak is not None:
            outer.streak.catch_up()  # Steps are finished in order.
        if outer is not None and (outer := self.current()) is not None and outer.mode == mode:
            if not (iterating and outer.iterating):
                return None
            self.end(outer, None)
            outer = self.current()
        if recorder.halt.due is not None and outer is None:
            recorder.halt.now()
        lane = recorder.lanes.get(mode) or recorder.lane(mode)
        lead = loop.hand_over(mode) if loop is not None and outer is None else None
        if not driven:
            lane.by_hand = lane.by_user = True
        self.newest = step = MarkedStep(self, outer)
        if lead is not None:
            self._take_in(step, lead)
        if recorder.last is None:
            recorder.look_for_providers()
        if recorder.nesting is not None:
            step.mode = mode
            recorder.nesting.enter_step(step, lane.upcoming)
        if self.components.in_use:
            adopt(step)
        if iterating:
            step.mode, step.iterating, step.fetching = mode, True, True
        elif lane.number(step):
            self.look_before(step)
        if not (iterating or driven) and self.profiling.alert():
            self.profiling.step_begins(step)
        _make_current(step)
        return step

    def look_before(self, step: MarkedStep) -> None:
        """Read the tensors of a step that is due, before it changes them."""
        for watcher in self.recorder.watchers:
            watcher.step_begins(step)

    def end(self, step: MarkedStep, error: type[BaseException] | None, counts: bool = True) -> None:
        if step.end:
            return
        step.end = now()
        if step.streak is not None:
            step.streak.end()
        outer = step.outer
        if _current() is step:
            _make_current(outer)
        if outer is not None:
            self.newest = outer
        if step.marker is not None:
            self.profiling.step_ends(step.marker, counts)
        if step.doorway is not None:
            step.doorway.leave()
            step.doorway = None
        if step.loop is not None:
            step.loop.flush()
            step.loop = None
        if not counts or step.fetching:
            self.recorder.salvage(step)
            return
        if outer is not None:
            outer.stamp(PAUSE, step.start, step.end)
            step.outer = None
        if error is not None and issubclass(error, Exception):
            step.error, step.failed_in = error.__name__, step.failed_in or 0
        if step.due:
            for watcher in self.recorder.watchers:
                watcher.step_ends(step)
        self.recorder.finish(step)

    def _take_in(self, step: MarkedStep, lead: Pass) -> None:
        """Begin with the loading, or whatever else was seen, since the last step."""
        step.absorb(lead)
        step.start = lead.start
        last = self.recorder.last
        if last is not None:
            in_one_loop = lead.source is not None and lead.source is self._last_source
            step.start = last.end if in_one_loop else max(last.end, lead.start)
            step.start = min(step.start, lead.end)
        self._last_source = lead.source

    def phase_begins(self, code: int) -> None:
        """Outside any marked step."""
        loop = self.loop()
        loop.open_phases.append((code, now(), loop.boundaries))

    def phase_ends(self, code: int) -> None:
        loop, end = self.loop(), now()
        for index in reversed(range(len(loop.open_phases))):
            if loop.open_phases[index][0] == code:
                _, start, boundaries = loop.open_phases.pop(index)
                if loop.boundaries - boundaries > 1:
                    return  # It was put around whole steps, so it is no phase of one.
                seen_inside = loop.latest is not None and loop.latest.end > start
                if PHASE_NAMES[code] == "data" and not seen_inside:
                    loop.fetched(start, end, None, code)
                else:
                    loop.aside(code, start, end)
                return

    def activity(self) -> Activity | None:
        """Called from another thread. None while no step has begun."""
        found = self._activity()
        return found._replace(phase=PHASE_NAMES[WAIT]) if found and self.recorder.waits.under_way else found

    def _activity(self) -> Activity | None:
        step, last = self.newest, self.recorder.last
        last_end = 0 if last is None else last.end
        if step is not None and not step.end:
            code = innermost_open(step.stamps) or getattr(step.loop, "phase", None)
            return Activity(PHASE_NAMES[code] if code else OTHER, last_end)
        if (found := self.loops.activity()) is not None:
            return found._replace(last_end=max(found.last_end, last_end))
        return None if last is None else Activity(OTHER, last_end)

    def catch_up(self) -> None:
        self.loops.catch_up()
        for streak in list(self.streaks):
            streak.catch_up()

    def undecided(self) -> list[Step]:
        return self.loops.undecided()

    def _likely_frameworks(self) -> tuple[str, ...]:
        """The likeliest first. A program often imports a framework that it does not use."""
        habits = self.loops.habits
        return ("torch",) if habits.may_update or habits.trained else ("tensorflow", "jax", "torch")

    def settle_loop(self) -> None:
        """The calling thread's loop is over, so its last steps can be decided."""
        if (loop := self.loops.thread.loop) is not None:
            loop.flush()

    def close(self) -> None:
        self.closed = True
        try:
            while (step := self.current()) is not None:
                self.end(step, None)
            self.loops.flush()
            self.catch_up()
            self.profiling.close()
        finally:
            self.recorder.close()
