"""Recording by hand. This is the hot path: before `init` it does nothing, and after it only stamps."""

from __future__ import annotations

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, overload

from otel_ml._faults import contain, warn_once
from otel_ml.collections import Collection, ModeKeys, as_mode
from otel_ml.recording import active
from otel_ml.telemetry.stamps import MAX_PHASES, MAX_STAMPS, code_of, fold, now

if TYPE_CHECKING:
    from otel_ml.recording.run import MarkedStep

__all__ = ["phase", "save_scalar", "save_tensor", "step"]

Function = TypeVar("Function", bound=Callable[..., Any])

_MODES: dict[object, str] = {key: mode.name.lower() for mode in ModeKeys for key in (mode, mode.name.lower())}
_current = active.step.get
MAX_PHASE_NAME = 100


def mode_name(mode: ModeKeys | str) -> str:
    return _MODES[as_mode(mode)]


def begin_step(mode: str, iterating: bool = False) -> MarkedStep | None:
    run = active.run
    if run is None or (active.compiling is not None and active.compiling()):
        return None
    try:
        return run.begin(mode, iterating)
    except Exception as error:
        contain(error, "beginning a step")
        return None


def end_step(step: MarkedStep | None, failure: type[BaseException] | None, counts: bool = True) -> None:
    if step is not None:
        try:
            step.run.end(step, failure, counts)
        except Exception as error:
            contain(error, "ending a step")


class _Joined:
    """Stands for a block that began no step: there is no run, or it is inside one of its mode."""

    __slots__ = ("step",)

    def __init__(self, step: MarkedStep | None) -> None:
        self.step = step


class StepMarker:
    """What `step` returns. One may be entered from several threads or tasks at once."""

    __slots__ = ("_entered", "_mode")

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._entered: list[MarkedStep | _Joined] = []

    def __enter__(self) -> None:
        self._entered.append(begin_step(self._mode) or _Joined(_current() if active.run else None))

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        entered = self._entered
        entry = entered[-1]
        if len(entered) > 1:
            current = _current()
            entry = next((each for each in entered[::-1] if getattr(each, "step", each) is current), entry)
        entered.remove(entry)
        if not isinstance(entry, _Joined):
            end_step(entry, kind)

    def __call__(self, function: Function) -> Function:
        from otel_ml.recording.decorating import around_whole

        return around_whole(function, lambda: StepMarker(self._mode))


@overload
def step(mode: ModeKeys | str = "train") -> StepMarker: ...
@overload
def step(mode: Function) -> Function: ...
def step(mode: Any = "train") -> Any:
    """Mark one step, as a context manager or as a decorator of a function, coroutine or generator.

    `mode` is "train", "eval" or "predict". From then on, that mode's steps are not found automatically.
    """
    if mode.__class__ is str and mode in _MODES:
        return StepMarker(mode)
    return StepMarker("train")(mode) if callable(mode) else StepMarker(mode_name(mode))


class PhaseMarker:
    """What `phase` returns. It holds no state, so one serves every use of its name."""

    __slots__ = ("_closing", "_opening")

    def __init__(self, name: str) -> None:
        self._opening = code_of(name)
        self._closing = ~self._opening

    def __enter__(self) -> None:
        if active.run is None or (active.compiling is not None and active.compiling()):
            return
        step = _current()
        if step is None or step.end:
            _outside_a_step("phase_begins", self._opening)
        else:
            stamps = step.stamps
            stamps += (self._opening, now())

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if active.run is None or (active.compiling is not None and active.compiling()):
            return
        step = _current()
        if step is None or step.end:
            _outside_a_step("phase_ends", self._opening)
        else:
            stamps = step.stamps
            stamps += (self._closing, now())
            if kind is not None and kind is not step.phase_error:
                step.phase_error, step.failed_in = kind, self._opening
            if len(stamps) > MAX_STAMPS:
                fold(stamps)

    def __call__(self, function: Function) -> Function:
        from otel_ml.recording.decorating import around_each_turn

        return around_each_turn(function, self)


def _outside_a_step(event: str, code: int) -> None:
    try:
        if (run := active.run) is not None:
            getattr(run, event)(code)
    except Exception as error:
        contain(error, "marking a phase")


_phases: dict[str, PhaseMarker] = {}
DATA = PhaseMarker("data")


@overload
def phase(name: str) -> PhaseMarker: ...
@overload
def phase(name: Function) -> Function: ...
def phase(name: Any) -> Any:
    """Mark a part of the current step, as a context manager or a decorator.

    Where phases nest, the time is the innermost one's. What lies outside them all is shown as `other`.
    """
    if active.compiling is not None and active.compiling():
        return DATA  # Any marker will do, since none acts here.
    try:
        return _phases[name]
    except (KeyError, TypeError):
        if callable(name):
            return phase(getattr(name, "__name__", type(name).__name__))(name)
        if len(text := str(name).encode(errors="replace").decode()) > MAX_PHASE_NAME and active.run:
            warn_once("phase name", f"a phase's name is cut to {MAX_PHASE_NAME} characters: {text[:40]!r}...")
        marker = PhaseMarker(text[:MAX_PHASE_NAME] or "unnamed")
        if isinstance(name, str) and len(_phases) < MAX_PHASES:
            _phases[name] = marker
        return marker


def save_scalar(name: str, value: object) -> None:
    """Record a number, or a tensor of one element, for the current step; between steps, for the last one."""
    run = active.run
    if run is not None and not (active.compiling is not None and active.compiling()):
        try:
            run.save_scalar(name, value)
        except Exception as error:
            contain(error, "saving a scalar")


def save_tensor(name: str, array: object, collection: Collection | str | None = None) -> None:
    """Record an array's distribution. Call it on every step if you like: it is read only when one is due.

    The values themselves are saved only if `init` chose its collection, or a regex that finds its name.
    """
    run = active.run
    if run is not None and not (active.compiling is not None and active.compiling()):
        try:
            run.save_tensor(name, array, collection)
        except Exception as error:
            contain(error, "saving a tensor")
