"""What a step computes, on its way from where it is seen to whoever records the step.

Eager code hands a note over at once. In code that is being compiled its values are symbolic, so a `Tracer`
keeps it, and hands it over with real values each time that code runs. Such code outlives a run, and so
nothing here belongs to one.
"""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from otel_ml.adapters.wrapping import containing

Variables = tuple["weakref.ref[Any]", ...]


class Kind(enum.IntEnum):
    BATCH = 0  # Keras is done with one. Scalars: its size.
    TRACKED = 1  # The metric named `loss` was updated. Scalars: the loss, and its weight.
    CRITERION = 2  # Scalars: what a `keras.Loss` returned.
    MODEL = 3  # One was called. Scalars: the size of its batch.
    BACKWARD = 4  # About variables. Scalars: the target. Tensors: the gradients.
    UPDATE = 5  # About an `Update`. Scalars: learning rate, loss scale, whether it is complete. Gradients.
    TENSOR = 6  # About a name and a collection.
    WEIGHTS = 7  # About variables. Tensors: their values.
    SUMMARY = 8  # About a name. Scalars: the value, and whether it is to be recorded.
    GRADIENT_SUMS = 9  # About variables. Scalars: one vector, with the sum of each one's gradient.
    VALUE_SUMS = 10  # About a layer's name, or None for the batch. Scalars: likewise, of its tensors.
    UNITS = 11  # About an `Activation`. Tensors: some of its rows.


PROBES = frozenset({Kind.GRADIENT_SUMS, Kind.VALUE_SUMS, Kind.UNITS})  # Of use only beside training.


@dataclass
class Activation:
    layer: str
    kind: str
    after: str | None  # The layer with weights that feeds it, which may be itself.
    axis: int  # Of its units.
    is_output: bool = True  # Until a layer with weights is seen to follow.


class Update(NamedTuple):
    optimizer: weakref.ref[Any]
    variables: Variables
    micro_batches: int  # Whose gradients the optimizer averages by itself.


class Rows(NamedTuple):
    """A sparse gradient. An index may occur more than once."""

    values: Any
    indices: Any


class Note(NamedTuple):
    kind: Kind
    about: Any = None
    scalars: Sequence[Any] = ()  # Any may be None.
    tensors: Sequence[Any] = ()  # Likewise. Left out where nobody wants them.

    @property
    def variables(self) -> Variables:
        if self.kind is Kind.UPDATE:
            return self.about.variables  # type: ignore[no-any-return]
        return self.about if self.kind is Kind.BACKWARD else ()


class Unpacker(Protocol):
    def unpack(self, values: Sequence[Any], /, tensors: bool) -> list[Note]: ...


Postpone = Callable[[Unpacker, Sequence[Any]], None]


class Listener(Protocol):
    @property
    def wants_tensors(self) -> bool: ...

    def expect(self, notes: Sequence[Note], looped: bool = False) -> None:
        """Code that gives these is about to run, and if `looped`, to report from other threads."""

    def take(self, notes: Sequence[Note], more: bool = False) -> None:
        """With `more`, they come from within compiled code that goes on running."""

    def postponer(self, packing: Packing) -> Postpone | None:
        """What takes the next call's scalars, to unpack them later or never. None asks for `take` instead."""

    def take_turn(self, notes: Sequence[Note]) -> None:
        """They end one turn of a compiled loop."""

    def fail(self, error: BaseException) -> None: ...

    def stamp(self, code: int, start: int, end: int) -> None: ...

    def data_ends(self) -> None: ...


class Packing:
    """Notes as flat lists of a compiler's tensors, and back."""

    def __init__(self, notes: Sequence[Note], is_symbolic: Callable[[Any], bool]) -> None:
        self.values: list[Any] = []  # The scalars first. Whoever packs them takes them away.
        places: dict[int, _Place] = {}

        def place(value: Any) -> Any:
            if isinstance(value, Rows):
                return Rows(*map(place, value))
            if not is_symbolic(value):
                return value
            if id(value) not in places:
                places[id(value)] = _Place(len(self.values))
                self.values.append(value)
            return places[id(value)]

        scalars = [tuple(map(place, note.scalars)) for note in notes]
        self.scalar_count = len(self.values)
        self.notes = [
            Note(note.kind, note.about, own, tuple(map(place, note.tensors)))
            for note, own in zip(notes, scalars, strict=True)
        ]

    def take_values(self) -> list[Any]:
        values, self.values = self.values, []
        return values

    def unpack(self, values: Sequence[Any], tensors: bool) -> list[Note]:
        return [
            Note(kind, about, _filled(scalars, values), _filled(own, values) if tensors else ())
            for kind, about, scalars, own in self.notes
        ]


def _filled(places: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """No closure that calls itself: that cycle would keep each step's gradients until a collection."""
    filled = []
    for each in places:
        if each.__class__ is _Place:
            filled.append(values[each])
        else:
            filled.append(Rows(*_filled(each, values)) if each.__class__ is Rows else each)
    return filled


class _Place(int):
    pass


class Relay:
    """Brings notes out of a compiled loop: the scalars on every turn, the rest only if it is wanted."""

    listener: Listener | None = None  # Whose call is running. The compiler's threads cannot ask `here`.

    def __init__(self, packing: Packing, *, ends_turn: bool) -> None:
        self._packing, self._ends_turn = packing, ends_turn

    def scalars(self, *values: Any) -> bool:
        """True asks for `everything` instead."""
        if (listener := Relay.listener) is not None and listener.wants_tensors:
            return True
        safely(self._hand_over, values, False)
        return False

    def everything(self, *values: Any) -> bool:
        safely(self._hand_over, values, True)
        return False

    def _hand_over(self, values: Sequence[Any], tensors: bool) -> None:
        if (listener := Relay.listener) is not None:
            notes = self._packing.unpack(values, tensors)
            listener.take_turn(notes) if self._ends_turn else listener.take(notes, more=True)


class Here(threading.local):
    """What this thread is in the middle of."""

    listener: Listener | None = None  # One of Keras's loops.
    deaf = False  # That loop is between batches, or in a callback.
    updating = False
    layers = 0  # How many are being called.
    tapes = 0  # How many of TensorFlow's are recording, eagerly or in a trace.
    called_a_model = False  # Since the first of those began.


here = Here()


# Returns where notes go if code is being compiled now, and None if it runs eagerly.
Tracer = Callable[[], list[Note] | None]


class Board:
    """What the adapters at work have put up for each other."""

    tensorflow_tracer: Tracer | None = None
    outside_keras: Callable[[], Listener | None] | None = None
    optimizers: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    model_names: ClassVar[set[str]] = set()


def listener() -> Listener | None:
    if here.listener is not None:
        return None if here.deaf else here.listener
    return Board.outside_keras() if Board.outside_keras is not None else None


def tensorflow_tracer() -> list[Note] | None:
    """Until `graphs` has patched TensorFlow, no value can be told from a symbolic one."""
    return [] if Board.tensorflow_tracer is None else Board.tensorflow_tracer()


def offer(tracer: Tracer, make: Callable[[bool], Iterator[Note] | Sequence[Note]]) -> None:
    """`make` is told whether tensors are wanted, and is not called if nobody would hear."""
    if (traced := tracer()) is not None:
        traced += make(True)
    elif (hearer := listener()) is not None and (notes := list(make(hearer.wants_tensors))):
        hearer.expect(notes)
        hearer.take(notes)


safely = containing("watching Keras or TensorFlow")
