"""Take from tensors what their collections need, at once, before the program changes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

from otel_ml import tensors
from otel_ml._faults import let_through, warn_once
from otel_ml.recording import containers
from otel_ml.recording.catalog import Use
from otel_ml.telemetry.step import Reading, Step
from otel_ml.tensors import jax_arrays
from otel_ml.tensors.shards import shard_of


@dataclass
class _Summaries:
    is_scalar: ClassVar[bool] = False
    readings: list[Reading]
    pending: tensors.Pending

    def ready(self) -> bool:
        return self.pending.ready()

    def finish(self, step: Step) -> None:
        for reading, summary in zip(self.readings, self.pending.result(), strict=True):
            reading.summary = summary


class _Scalar:
    """A number that JAX has yet to compute. It holds its name's place, so that the last saved stands."""

    is_scalar: ClassVar[bool] = False  # It goes wherever the step's saved scalars go.

    def __init__(self, name: str, array: Any) -> None:
        self._name, self._array = name, array
        self.placeholder = float("nan")  # A new object, which is known by its identity.

    def ready(self) -> bool:
        try:
            # A program may delete all live arrays, and `is_ready` then crashes the process.
            return bool(self._array.is_deleted() or self._array.is_ready())
        except Exception:  # Its computation failed, as `finish` will say.
            return True

    def finish(self, step: Step) -> None:
        if step.saved.get(self._name) is self.placeholder:
            try:
                step.save(self._name, jax_arrays.as_float(self._array))
            except Exception as error:
                step.saved = {name: value for name, value in step.saved.items() if name != self._name}
                warn_once(("scalar", self._name), f"the scalar {self._name!r} is not recorded: {error}")


class _Wish:
    """What some collections want of a tensor, together."""

    def __init__(self, uses: Sequence[Use]) -> None:
        self.uses = tuple(use.key for use in uses)
        self.summary = any(use.measured for use in uses)
        self.raw = any(use.raw for use in uses)
        self.reductions = {each for use in uses if not use.from_summary for each in use.reductions}


_wish = lru_cache(maxsize=256)(_Wish)


def read(step: Step, found: Iterable[tuple[str, Any, tuple[Use, ...]]], *, settled: bool) -> list[Reading]:
    """Read each `(name, array, uses)` into `step`. What cannot be read is skipped, with one warning."""
    readings, glanced, glances, to_summarise = [], [], [], []
    for name, array, uses in found:
        wish = _wish(uses)
        try:
            seen = tensors.glance(array, values=wish.raw)
            reading = _read_one(name, array, wish, seen)
        except Exception as error:  # The array is the user's, and so are the ways in which it can fail.
            _skip(name, error)
            continue
        if reading is not None:
            reading.settled = settled
            readings.append(reading)
            if wish.summary and seen is not None:
                glanced.append(reading)
                glances.append(seen)
            elif wish.summary:
                to_summarise.append((reading, array))
    for reading, summary in zip(glanced, tensors.summarize_glanced(glances), strict=True):
        reading.summary = summary
    if failed := _summarise(step, to_summarise):
        readings = [reading for reading in readings if reading.name not in failed]
    step.keep(readings)
    return readings


def read_jax_scalar(step: Step, name: str, value: Any) -> bool:
    """Now if it is ready, or else later. False if it is no number of JAX's."""
    if not jax_arrays.is_number(value):
        return False
    if (copy := jax_arrays.copy_if_unfinished(value)) is None:
        step.save(name, jax_arrays.as_float(value))
    else:
        late = _Scalar(name, copy)
        step.save(name, late.placeholder)
        step.wait_for(late)
    return True


def leaves_of(name: str, value: Any) -> dict[str, Any]:
    """The arrays in what the user saved. One warning covers all that JAX keeps from being read."""
    try:
        found = containers.leaves(name, value)
    except Exception as error:  # Its containers are the user's too.
        _skip(name, error)
        return {}
    for path, leaf in list(found.items()):
        if jax_arrays.is_array(leaf):
            try:
                jax_arrays.check_readable(leaf)
            except TypeError as error:
                warn_once(("tensor", name), f"the tensor {path!r} is not recorded: {error}")
                del found[path]
    return found


def _read_one(name: str, array: Any, wish: _Wish, seen: tensors.Glance | None) -> Reading | None:
    if seen is not None:
        reading = Reading(name, wish.uses, seen.shape, None, seen.values)
    elif tensors.has_data(array):
        reading = Reading(name, wish.uses, tensors.shape_of(array), shard=shard_of(array))
        try:
            reading.raw = tensors.to_numpy(array) if wish.raw else None
        except ValueError as error:
            warn_once(("raw", name), f"the values of {name!r} are not saved: {error}")
    else:
        return None  # A lazy parameter is picked up once it has values.
    if wish.reductions and not (reading.raw is not None and reading.raw.dtype.kind in "SU"):
        reading.reductions = tensors.reduce(array, wish.reductions)
    return reading


def _summarise(step: Step, wanted: list[tuple[Reading, Any]]) -> set[str]:
    """Returns the names of those that have nothing to show."""
    if not wanted:
        return set()
    try:
        pending = tensors.summarize_later([array for _, array in wanted])
    except Exception as error:
        let_through(error)
        if len(wanted) > 1:
            return set().union(*(_summarise(step, [one]) for one in wanted))
        reading = wanted[0][0]
        if reading.raw is not None:
            return set()  # Text, which can be saved but not summarised.
        _skip(reading.name, error)
        return {reading.name}
    late = _Summaries([reading for reading, _ in wanted], pending)
    if late.ready():
        late.finish(step)
    else:
        step.wait_for(late)
    return set()


def _skip(name: str, error: Exception) -> None:
    let_through(error)
    warn_once(("tensor", name), f"the tensor {name!r} is not recorded: {error}")
