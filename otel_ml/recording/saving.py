"""`save_scalar` and `save_tensor`: which step a value belongs to, and whether a tensor is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_ml._faults import let_through, warn_once
from otel_ml.collections import Collection
from otel_ml.recording.passes import Pass
from otel_ml.telemetry.step import Afterthought, Step

if TYPE_CHECKING:
    from otel_ml.recording.catalog import Look, Use
    from otel_ml.recording.run import Run

MAX_SCALARS = 10_000
MAX_NAME = 1000


class Saving:
    def __init__(self, run: Run) -> None:
        self._run, self._recorder = run, run.recorder
        self._scalar_names: set[str] = set()
        # By mode and tensor name, the steps at which it was last read and last offered.
        self._history: dict[tuple[str, str], tuple[int | None, int]] = {}

    def save_scalar(self, name: str, value: Any) -> None:
        if name.__class__ is not str or name not in self._scalar_names:
            if not _is_name(name, "scalar"):
                return
            if len(self._scalar_names) >= MAX_SCALARS:
                warn_once(
                    "scalars", f"there are over {MAX_SCALARS:,} scalar names; later ones are not recorded"
                )
                return
            self._scalar_names.add(name)
        step = self._open_step()
        if value.__class__ is float:
            step.save(name, value)
        else:
            self._save_scalar(step, name, value)
        if isinstance(step, Afterthought):
            self._recorder.file_afterthought(step)

    def _save_scalar(self, step: Step, name: str, value: Any) -> None:
        try:
            if isinstance(value, int | float):
                step.save(name, float(value))
            elif not any(
                read(step, value, lambda s, number: s.save(name, number)) for read in self._run.scalar_readers
            ):
                from otel_ml.recording.reading import read_jax_scalar

                if not read_jax_scalar(step, name, value):
                    step.save(name, _as_float(value))
        except Exception as error:  # The value is the user's, and so are the ways in which it can fail.
            let_through(error)
            warn_once(("scalar", name), f"the scalar {name!r} is not recorded: {error}")

    def save_tensor(self, name: str, array: Any, collection: Collection | str | None) -> None:
        """On steps that are due. With no interval set, also when the program keeps a slower pace."""
        collection = collection.name if isinstance(collection, Collection) else collection
        if not _is_name(name, "tensor") or not (collection is None or _is_name(collection, "collection")):
            return
        catalog, step = self._recorder.catalog, self._open_step()
        mode, number, look = self._outlook(step)
        lane = self._recorder.lane(mode)
        last_read, last_call = self._history.get((mode, name), (None, number))
        rare = number - last_call > 1 and self._recorder.pipeline.budget.summaries.free > 0
        since = None if rare else last_read

        def missed(use: Use) -> bool:
            return lane.was_missed(use.schedules[mode], since, number)

        if catalog.is_worth_a_look(name, collection, look, missed):
            last_read = (
                number if self._save_tensor(step, name, array, collection, look, missed) else last_read
            )
        if catalog.knows(name, collection):
            self._history[mode, name] = last_read, number
        if isinstance(step, Afterthought):
            self._recorder.file_afterthought(step)

    def _save_tensor(
        self,
        step: Step,
        name: str,
        value: Any,
        collection: str | None,
        look: Look,
        missed: Callable[[Use], bool],
    ) -> bool:
        """Read those of its arrays that are due or were missed, and say whether there were any."""
        from otel_ml.recording.reading import leaves_of

        catalog, leaves = self._recorder.catalog, leaves_of(name, value)
        found, off_schedule = [], {}
        for leaf, route in catalog.route_leaves(name, collection, leaves).items():
            extra = [use for use in route if missed(use)]
            if uses := tuple(use for use in route if use in extra or use.due(look)):
                earlier = step.readings.get(leaf)
                also = tuple(map(catalog.use, earlier.uses if earlier else ()))
                found.append((leaf, leaves[leaf], tuple(dict.fromkeys(also + uses))))
                off_schedule[leaf] = (*(use.key for use in extra), *(earlier.off_schedule if earlier else ()))
        readings = self._recorder.read(step, found, settled=False) if found else []
        for reading in readings:
            reading.by_hand, reading.off_schedule = True, off_schedule[reading.name]
        return bool(readings)

    def _outlook(self, step: Step) -> tuple[str, int, Look]:
        """The mode and number that `step` has or is likely to get, and the schedules that may pick it."""
        if isinstance(step, Pass):
            loop = self._run.loop()
            mode = loop.likely_mode(step)
            return mode, self._recorder.lane(mode).upcoming, loop.look(step)
        if getattr(step, "fetching", False):
            lane = self._recorder.lane(step.mode)
            return step.mode, lane.upcoming, [(step.mode, lane.due(lane.upcoming))]
        return step.mode, step.number, [(step.mode, step.due)]

    def _open_step(self) -> Step:
        """Where a value that is saved now belongs."""
        step = self._run.current()
        if step is not None:
            return step
        loop = self._run.loops.thread.loop
        return (loop.latest if loop is not None else None) or self._recorder.afterthought()


def _is_name(name: object, kind: str) -> bool:
    if isinstance(name, str) and 0 < len(name) <= MAX_NAME and (name.isascii() or _is_unicode(name)):
        return True
    shown = repr(name)[:80]
    warn_once(
        (kind, shown), f"{shown} is not recorded: a {kind}'s name is text of 1 to {MAX_NAME} characters"
    )
    return False


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _as_float(value: Any) -> float:
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, str | bytes) or not (hasattr(value, "__float__") or hasattr(value, "__dlpack__")):
        raise TypeError(f"it is a {type(value).__name__}, not a number")
    if not (hasattr(value, "shape") or hasattr(value, "__dlpack__")):
        return float(value)
    from otel_ml import tensors

    if any(length != 1 for length in tensors.shape_of(value)):
        raise TypeError(f"it has the shape {tensors.shape_of(value)}; use save_tensor")
    item = tensors.to_numpy(value).item()
    if isinstance(item, str | bytes):
        raise TypeError("it is text, not a number")
    return float(item)
