"""What a step computes, on its way from where it is seen to whoever records the step.

Eager code hands a note over at once. In code that is being compiled its values are symbolic, so a `Tracer`
keeps it, and hands it over with real values each time that code runs.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    METRIC = 12  # Outside Keras's loops, one was given a model's outputs.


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
