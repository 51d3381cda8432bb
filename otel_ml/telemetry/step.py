"""What is known about one step, as it is handed from recording to telemetry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from otel_ml.telemetry.stamps import MAX_STAMPS, fold

if TYPE_CHECKING:
    import numpy.typing as npt
    from opentelemetry.trace import Span, SpanContext

    from otel_ml.tensors import Summary
    from otel_ml.tensors.shards import Shard

TRAIN, EVAL, PREDICT = "train", "eval", "predict"

# The scalars that mean something to us
LOSS, BATCH_SIZE, TOKENS, GRAD_NORM = "loss", "batch_size", "tokens", "grad_norm"
LEARNING_RATE = "learning_rate"

# Of tensor names
GRADIENT_PREFIX, OPTIMIZER_PREFIX = "gradient/", "optimizer/"

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


class Late(Protocol):
    """A result that an accelerator has yet to deliver. Its step waits for it; the program does not."""

    is_scalar: ClassVar[bool]

    def ready(self) -> bool: ...

    def finish(self, step: Step) -> None:
        """Write the result into `step`, waiting for it if need be."""


@dataclass(slots=True)
class Reading:
    """What was taken from one tensor."""

    name: str
    uses: tuple[str, ...]  # The keys of what its collections do with it.
    shape: tuple[int, ...]
    summary: Summary | None = None
    raw: npt.NDArray[Any] | None = None
    reductions: dict[str, float] | None = None
    shard: Shard | None = None
    replica: bool = False  # Another rank has the same values, and it is that one that exports them.
    by_hand: bool = False  # From `save_tensor`.
    settled: bool = False  # A later reading in the same step does not replace it.
    unclaimed: bool = False  # A gradient that waits for its optimizer, and is dropped if that never acts.
    off_schedule: tuple[str, ...] = ()  # Those that keep it even if its step is not due.


class Step:
    """A step, or a piece of one. Times are `stamps.now()`.

    The defaults live on the class and are never changed in place, so an ordinary step costs two fields.
    """

    counts = True  # As a step.
    mode = TRAIN
    number = 0
    global_number = 0
    end = 0
    has_values = False  # Any of the next eleven is in use.
    saved: Mapping[str, float] = _NOTHING  # The user's scalars. The last value stands.
    observed: Mapping[str, float] = _NOTHING  # An adapter's scalars. The first value stands.
    sums: Mapping[str, float] = _NOTHING  # Scalars that add up over micro-batches.
    norms: Mapping[int, float] = _NOTHING  # What the program's clipping found, for each set of gradients.
    criteria: Sequence[tuple[str, float]] = ()  # What each loss module returned, under its tensor name.
    readings: Mapping[str, Reading] = _NOTHING
    late: Sequence[Late] = ()
    notes: Sequence[tuple[str, Mapping[str, Any]]] = ()  # Each one's kind and data: see `store/notes.py`.
    events: Sequence[tuple[str, Mapping[str, Any]]] = ()  # For its span: each one's name and attributes.
    postponed: Callable[[], object] | None = None  # Adds scalars when the step is settled, on any thread.
    live: Sequence[Span] = ()  # Begun while it ran, for the application's spans to nest under.
    scalars: Mapping[str, float] = _NOTHING  # All the scalars, once the step is settled.
    due: frozenset[str] = frozenset()  # The schedules that pick this step for its tensors.
    error: str | None = None
    failed_in: int | None = None  # The code of the phase that the error came from, or 0 for none.
    left = False  # Its loop was left in it, perhaps by an error that is yet to be heard of.
    skipped = False  # A loss scaler left the update out.
    scaled = False  # A loss scaler was in use, so non-finite gradients are an overflow.
    device_times: dict[int, int] | None = None  # When the accelerator reached each stamp's time.
    profile: str | None = None  # The file that has its profile.
    caller: SpanContext | None = None  # The application's span that was current, or a component's.
    nests: bool | None = None  # If it began inside a component: whether that one's trace has a place for it.

    def __init__(self, start: int) -> None:
        self.start = start
        self.stamps: list[int] = []

    def stamp(self, code: int, start: int, end: int) -> None:
        self.stamps += (code, start, ~code, end)
        if len(self.stamps) > MAX_STAMPS:
            fold(self.stamps)

    def failed_phase(self) -> int:
        """An adapter does not say which: it stamps the phase that failed last."""
        if self.failed_in is None and self.error and self.stamps:
            return max(self.stamps[-2], ~self.stamps[-2])
        return self.failed_in or 0

    def save(self, name: str, value: float) -> None:
        self._own("saved", dict)[name] = value

    def observe(self, name: str, value: float) -> None:
        if self.observed is _NOTHING:  # This and `add` run on every step, and only on its own thread.
            self.observed, self.has_values = {name: value}, True
        else:
            self._own("observed", dict).setdefault(name, value)

    def set_norm(self, gradients: int, value: float) -> None:
        self._own("norms", dict)[gradients] = value

    def add(self, name: str, value: float) -> None:
        sums: Any = self.sums
        if sums is _NOTHING:
            self.sums, self.has_values = {name: value}, True
        else:
            sums[name] = sums[name] + value if name in sums else value

    def add_criterion(self, name: str, value: float) -> None:
        criteria = self._own("criteria", list)
        if len(criteria) < MAX_STAMPS:
            criteria.append((name, value))

    def note(self, kind: str, /, **data: Any) -> None:
        self._own("notes", list).append((kind, data))

    def event(self, name: str, attributes: Mapping[str, Any]) -> None:
        """A step that has an event is traced."""
        self._own("events", list).append((name, attributes))

    def keep(self, new: Iterable[Reading]) -> None:
        readings = self._own("readings", dict)
        for reading in new:
            if reading.name not in readings or not readings[reading.name].settled:
                readings[reading.name] = reading

    def wait_for(self, late: Late) -> None:
        self._own("late", list).append(late)

    def go_live(self, span: Span) -> None:
        self._own("live", list).append(span)

    def take_values(self, other: Step) -> None:
        """Take over all that `other` holds except its times."""
        if other.error and not self.error:
            self.error, self.failed_in = other.error, self.failed_in or other.failed_phase()
        self.skipped |= other.skipped
        self.scaled |= other.scaled
        if not other.has_values:
            return
        for name, value in other.saved.items():
            self.save(name, value)
        for name, value in other.observed.items():
            self.observe(name, value)
        for gradients, value in other.norms.items():
            self.set_norm(gradients, value)
        for name, value in other.sums.items():
            self.add(name, value)
        for name, value in other.criteria:
            self.add_criterion(name, value)
        if other.readings:
            self.keep(other.readings.values())
        for kind, data in other.notes:
            self.note(kind, **data)
        for name, attributes in other.events:
            self.event(name, attributes)
        for late in other.late:
            self.wait_for(late)
        for span in other.live:
            self.go_live(span)

    def absorb(self, other: Step) -> None:
        """Take over a later piece of the same step."""
        self.take_values(other)
        self.stamps += other.stamps
        if len(self.stamps) > MAX_STAMPS:
            fold(self.stamps)

    def _own(self, field: str, kind: type) -> Any:
        value = getattr(self, field)
        if type(value) is not kind:
            self.has_values = True
            value = vars(self).setdefault(field, kind())  # Atomic, should two threads come at once.
            if type(value) is not kind:  # It was emptied.
                setattr(self, field, value := kind(value))
        return value


class Afterthought(Step):
    """Values saved between steps. They are filed under the step before, and take no time."""

    counts = False

    def __init__(self, at: int, about: Step | None) -> None:
        super().__init__(at)
        self.end = at
        if about is not None:
            self.mode, self.number, self.due = about.mode, about.number, about.due
            self.global_number = about.global_number
