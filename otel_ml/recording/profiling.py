"""Frameworks' profilers line up with our steps: each gets a marker, and some can be profiled on request."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from otel_ml._faults import contain, warn_once
from otel_ml.telemetry.stamps import PAUSE, PHASE_NAMES, now
from otel_ml.telemetry.step import PREDICT, TRAIN

if TYPE_CHECKING:
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from otel_ml.recording.recorder import Recorder
    from otel_ml.recording.run import MarkedStep

Check = Callable[[], object]
Close = Callable[[bool], None]  # Ends a marker. It is told whether that was a step after all.


class Profiler(ABC):
    running: Check  # Asked on every step, so it must cost next to nothing.
    file: str  # Where `stop`'s output belongs in the run folder, given `steps` and `worker`.

    @abstractmethod
    def mark_step(self, mode: str, number: int) -> Close: ...

    @abstractmethod
    def mark_phase(self, name: str) -> Close: ...

    @abstractmethod
    def start(self, folder: Path) -> None: ...

    @abstractmethod
    def stop(self, folder: Path) -> Path: ...

    @abstractmethod
    def starters(self) -> Iterable[tuple[object, str]]:
        """Where the functions are by which a program starts it, each as an owner and a name."""

    def is_taken(self) -> bool:
        """Whether the program is using it."""
        return bool(self.running())

    def has_computed(self) -> bool:
        """Whether its framework is known to be at work, and not just imported."""
        return False


class Profiled(NamedTuple):
    mode: str
    steps: range
    file: str  # As a path or an address.


class Marker:
    """One step's, in each profiler that is running."""

    def __init__(self, profilers: list[Profiler], mode: str, number: int, *, shown: bool) -> None:
        self.profilers, self.mode, self.number = profilers, mode, number
        self._closers = [each.mark_step(mode, number) for each in profilers if shown]
        self._phases: list[tuple[int, Close]] = []

    def phase(self, code: int) -> None:
        """A stamp's code: it opens a phase, or closes one."""
        if code >= 0:
            self._phases += ((code, each.mark_phase(PHASE_NAMES[code])) for each in self.profilers)
        for _ in self.profilers if code < 0 else ():
            if opened := [each for each in self._phases if each[0] == ~code]:
                self._phases.remove(opened[-1])
                opened[-1][1](True)

    def close(self, counts: bool) -> None:
        closers = [*self._closers, *(close for _, close in self._phases)]
        self.profilers, self._closers, self._phases = [], [], []
        for close in reversed(closers):
            close(counts)


class _MarkingStamps(list[int]):
    """A profiled step's stamps. So phases that are marked by hand never have to ask about profilers."""

    marker: Marker

    def __iadd__(self, stamps: Iterable[int]) -> Any:  # type: ignore[override,misc]
        stamps = tuple(stamps)
        self.extend(stamps)
        if len(stamps) == 2:  # As it happens. Adapters stamp both ends afterwards.
            self.marker.phase(stamps[0])
        return self


class Profiling:
    def __init__(self, recorder: Recorder, guess: Callable[[], Iterable[str]]) -> None:
        """`guess` gives the frameworks that the program may be using, the likeliest first."""
        self._recorder, self._guess = recorder, guess
        self.profilers: dict[str, Profiler] = {}
        self.asked_for = recorder.options.settings.profile_steps  # None once they are past.
        self._own: tuple[Profiler, TemporaryDirectory[str], str] | None = None
        self._reached = 0  # The last step that began under it.
        self._pauses: list[tuple[int, int]] = []  # Starting and stopping take long, and are no step's doing.
        self._watch()

    def add(self, framework: str, profiler: Profiler) -> None:
        self.profilers[framework] = profiler
        self._watch()

    def giving_way(self, profiler: Profiler, starter: Callable[..., Any]) -> Callable[..., Any]:
        """Ours ends when the program's starts. Two at once raise in TensorFlow and JAX, and crash torch."""

        @functools.wraps(starter)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._own is not None and self._own[0] is profiler:
                try:
                    self._end_early()
                except Exception as error:
                    contain(error, "ending a profile")
            return starter(*args, **kwargs)

        return wrapper

    def step_begins(self, step: MarkedStep, framework: str | None = None, *, marks: bool = True) -> None:
        if self.asked_for:
            self.follow(step.mode, step.number, framework)
        if self._pauses:
            pauses, self._pauses = self._pauses, []
            for start, end in pauses:
                step.stamp(PAUSE, start, end)
            self._watch()
        if profilers := [each for each in self.profilers.values() if each.running()]:
            step.stamps = stamps = _MarkingStamps(step.stamps)
            step.marker = stamps.marker = Marker(profilers, step.mode, step.number, shown=marks)

    def step_ends(self, marker: Marker, counts: bool = True) -> None:
        marker.close(counts)
        if counts:
            self.follow(marker.mode, marker.number + 1, None, may_start=False)

    def follow(self, mode: str, number: int, framework: str | None, *, may_start: bool = True) -> None:
        """Start or stop the profiler that was asked for, ahead of this step."""
        steps, profiled = self.asked_for, self._recorder.profiled
        if not steps or mode != (profiled.mode if profiled else self._main_mode(mode)):
            return
        start = now()
        if may_start:
            self._reached = number
        if number >= steps.stop:
            self.close()
        elif number in steps and may_start and self._own is None:
            self._start(mode, range(number, steps.stop), framework)
        else:
            return
        self._pauses.append((start, now()))
        self._watch()

    def close(self) -> None:
        own, self._own, self.asked_for = self._own, None, None
        self._watch()
        if own is None:
            return
        from pathlib import Path

        profiler, scratch, name = own
        try:
            with scratch:
                data = profiler.stop(Path(scratch.name)).read_bytes()
        except Exception as error:  # The program may have stopped it.
            warn_once("profile", f"the profile is not saved: {error}")
        else:
            assert self._recorder.pipeline.folder is not None
            self._recorder.pipeline.folder.write_file(name, data)

    def _end_early(self) -> None:
        if (profiled := self._recorder.profiled) is not None:
            self._recorder.profiled = profiled._replace(steps=range(profiled.steps.start, self._reached + 1))
        warn_once("profile", "OTEL_ML_PROFILE_STEPS ends early: the program is starting its own profiler")
        self.close()

    def _watch(self) -> None:
        """`alert` says whether `step_begins` has anything to do. For one framework, no Python code runs."""
        checks = [each.running for each in self.profilers.values()]
        self.alert: Check = object if self.asked_for or self._pauses else _any_of(*checks)

    def _main_mode(self, mode: str) -> str:
        return PREDICT if mode == PREDICT and not self._recorder.lane(TRAIN).upcoming else TRAIN

    def _start(self, mode: str, steps: range, framework: str | None) -> None:
        from pathlib import Path  # These two would add an eighth to every start.
        from tempfile import TemporaryDirectory

        likely = filter(None, map(self.profilers.get, [framework] if framework else self._guess()))
        profiler = max(likely, key=lambda each: each.has_computed(), default=None)
        folder, scratch = self._recorder.pipeline.folder, TemporaryDirectory(prefix="otel-ml-")
        try:
            if profiler is None or folder is None:
                raise LookupError("it needs PyTorch, TensorFlow or JAX")
            if profiler.is_taken():
                raise LookupError("the program's own profiler is running")
            name = profiler.file.format(steps=f"steps-{steps[0]}-{steps[-1]}", worker=folder.worker)
            profiled = Profiled(mode, steps, folder.place_of(name))
            profiler.start(Path(scratch.name))
        except Exception as error:
            warn_once("profile", f"OTEL_ML_PROFILE_STEPS has no effect: {error}")
            scratch.cleanup()
            self.asked_for = None
        else:
            self._own, self._recorder.profiled = (profiler, scratch, name), profiled


def _any_of(first: Check = bool, second: Check | None = None, third: Check = bool) -> Check:
    """Three frameworks have a profiler, and a loop over them would cost twice as much."""
    return first if second is None else lambda: first() or second() or third()
