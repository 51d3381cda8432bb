"""Read one worker's steps, summaries and notes once through, in step with each other."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.examiner import Item, step_of
from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.snapshot import Snapshot
from otel_ml.store import frames, summaries
from otel_ml.store.errors import DamagedData
from otel_ml.store.notes import Note, NoteCursor
from otel_ml.store.stored_steps import StepCursor
from otel_ml.store.streams import Cursor, Streams
from otel_ml.store.summary_frames import STATISTICS
from otel_ml.store.table import StepBlock

_STREAMS = ("steps", "summaries")
_FINDING_TEXT = ("rule", "subject", "evidence", "advice")


class StoredFeed:
    """It remembers its place, so that a live run can be read again and again."""

    def __init__(self, streams: Streams, worker: str, on_read: Callable[[int], None]) -> None:
        self._streams, self._worker, self._on_read = streams, worker, on_read
        self._steps = StepCursor(streams, worker, on_read=on_read)
        self._summaries = Cursor(streams, worker, "summaries", frames.SUMMARIES)
        self._notes = NoteCursor(streams, worker)

    def size(self) -> int:
        return sum(sum(self._streams.segments(self._worker, stream).values()) for stream in _STREAMS)

    def read(self) -> Iterator[StepBlock | Item]:
        """What belongs to a block's steps comes before that block."""
        sources: list[Iterator[Item]] = [self._notes.read(), self._snapshots()]
        reached = [-1] * len(sources)
        for block in map(_tidied, self._steps.read()):
            last = int(block.steps.max(initial=-1)) if block.mode is ModeKeys.TRAIN else -1
            for place, source in enumerate(sources):
                while 0 <= last >= reached[place] and (item := next(source, None)) is not None:
                    reached[place] = max(reached[place], step_of(item) or 0)
                    yield item
            yield block
        for source in sources:
            yield from source

    def undecided(self) -> list[StepBlock]:
        """The steps that the process still held. In a live run they may change, so take them once, last."""
        return [_tidied(block) for block in self._steps.undecided()]

    def _snapshots(self) -> Iterator[Snapshot]:
        """A step with many tensors has several frames."""
        held: Snapshot | None = None
        for name, frame in self._summaries.read():
            self._on_read(len(frame.description) + len(frame.data))
            try:
                part = _decode(frame)
            except DamagedData as error:
                self._streams.source.damaged(name, error)
                continue
            if held is not None and (held.mode, held.step) == (part.mode, part.step):
                names = held.layout.names + part.layout.names
                part = Snapshot(part.mode, part.step, names, np.concatenate((held.table, part.table)))
            elif held is not None:
                yield held
            held = part
        if held is not None:
            yield held


def noted_finding(note: Note, worker: str) -> Finding | None:
    """None if the note is of the wrong form."""
    try:
        rule, subject, evidence, advice = (str(note.data[key]) for key in _FINDING_TEXT)
        numbers = {name: float(value) for name, value in note.data["numbers"].items()}
    except (KeyError, AttributeError, TypeError, ValueError, OverflowError):
        return None
    return Finding(rule, note.mode or "train", note.step or 0, worker, subject, evidence, advice, numbers)


def _tidied(block: StepBlock) -> StepBlock:
    block.mode = ModeKeys.TRAIN if block.mode is ModeKeys.GLOBAL else block.mode
    block.scalars = {key: series for key, series in block.scalars.items() if len(series[0])}
    return block


def _decode(frame: frames.Frame) -> Snapshot:
    names = _names(frame.description)
    if len(frame.data) < summaries.STEP.size + len(names) * STATISTICS.itemsize:
        raise DamagedData("a summary does not fit its frame")
    step, *_ = summaries.STEP.unpack_from(frame.data)
    rows = np.frombuffer(frame.data, STATISTICS, len(names), summaries.STEP.size)
    mode = ModeKeys.TRAIN if frame.mode is ModeKeys.GLOBAL else frame.mode
    return Snapshot(mode.name.lower(), step, names, structured_to_unstructured(rows, np.float64, copy=True))


@lru_cache(maxsize=32)
def _names(description: bytes) -> tuple[str, ...]:
    return tuple(summaries.parse_roster(description).rows)
