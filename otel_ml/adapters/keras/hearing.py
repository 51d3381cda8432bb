"""Who hears a thread's notes: one of Keras's loops, or else TensorFlow's adapter.

Compiled code outlives a run, and so nothing here belongs to one.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from otel_ml.adapters.keras.notes import Note
from otel_ml.adapters.keras.packing import Packing, Unpacker
from otel_ml.adapters.wrapping import containing
from otel_ml.telemetry.stamps import now

Postpone = Callable[[Unpacker, Sequence[Any]], None]

safely = containing("watching Keras or TensorFlow")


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

    def fail(self, error: BaseException) -> None:
        """The step's own code raised it."""

    def stamp(self, code: int, start: int, end: int) -> None:
        """A phase is over."""

    def data_ends(self) -> None:
        """A dataset has run out."""

    def inferred(self, start: int, end: int, size: int | None) -> None:
        """The last notes were of a call that only ran models, on a batch of this size."""

    def saved(self, start: int, end: int) -> None:
        """A checkpoint was written."""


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
    updating = False  # An optimizer is at work.
    saving = False  # A checkpoint is being written.
    layers = 0  # How many are being called.
    tapes = 0  # How many of TensorFlow's are recording, eagerly or in a trace.
    called_a_model = False  # Since the first of those began.


here = Here()


# Returns where notes go if code is being compiled now, and None if it runs eagerly.
Tracer = Callable[[], list[Note] | None]


class Board:
    """What Keras's and TensorFlow's adapters share, so that neither has to be loaded for the other."""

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


def timing_checkpoint(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """To go around a method that saves. It counts also in a callback, where nothing else is heard."""
    if here.saving:
        return original(*args, **kwargs)
    here.saving, start = True, now()
    try:
        return original(*args, **kwargs)
    finally:
        here.saving = False
        if (hearer := here.listener or safely(listener)) is not None:
            safely(hearer.saved, start, now())
