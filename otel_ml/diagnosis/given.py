"""What a user's rule is given. It cannot be changed, since the other rules and the run folder get it too."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from otel_ml.store.table import Ints, Series, StepBlock


class Statistics(NamedTuple):
    """The first fields of a `Summary`. What a run did not save is NaN."""

    count: float  # type: ignore[assignment]
    min: float
    max: float
    mean: float
    std: float
    l2: float
    zero_count: float
    nan_count: float
    inf_count: float


class Tensors(Mapping[str, Statistics]):
    """A summarised step: each tensor's statistics, by its name."""

    def __init__(self, mode: str, step: int, rows: Mapping[str, int], table: NDArray[np.float64]) -> None:
        self.mode, self.step = mode, step
        self._rows, self._table = rows, table

    def __getitem__(self, name: str) -> Statistics:
        return Statistics(*self._table[self._rows[name]].tolist())

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Tensors(mode={self.mode!r}, step={self.step}, names={list(self)})"


@dataclass(frozen=True, eq=False)
class Steps:
    """Steps of one mode, a row each, as in `run.step_table()`. Times are in nanoseconds."""

    mode: str
    steps: Ints
    global_steps: Ints
    starts: Ints
    durations: Ints
    flags: NDArray[np.uint8]
    phases: Mapping[str, Ints]  # -1 where the phase was not measured.
    scalars: Mapping[str, Series]  # Each has its own step numbers, and its values.


def read_only(block: StepBlock) -> Steps:
    return Steps(
        block.mode.name.lower(),
        _locked(block.steps),
        _locked(block.global_steps),
        _locked(block.starts),
        _locked(block.durations),
        _locked(block.flags),
        {name: _locked(spent) for name, spent in block.phases.items()},
        {name: (_locked(at), _locked(values)) for name, (at, values) in block.scalars.items()},
    )


def _locked(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
