"""Find the steps among spans, and the time that each spent in its phases."""

from __future__ import annotations

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from otel_ml.collections import ModeKeys
from otel_ml.store.table import FAILED, SKIPPED
from otel_ml.telemetry import names
from otel_ml_exporters._points import step_number

_MODES = {
    names.step_span(mode.name.lower()): mode for mode in (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)
}
_PHASES = frozenset({"data", "forward", "backward", "optimizer", "checkpoint"})
# Most spans of an application are under no step, and would wait for one for ever.
_MAX_WAITING = 20_000

_Id = tuple[int, int]


class Row(NamedTuple):
    mode: ModeKeys
    step: int | None
    start: int
    duration: int
    flags: int
    phases: dict[str, int]
    loss: float | None


class _Child(NamedTuple):
    id: _Id
    phase: str | None
    duration: int


class StepFinder:
    """Children end first, so they wait here, from one batch to the next, until their step comes."""

    def __init__(self) -> None:
        self._children: OrderedDict[_Id, list[_Child]] = OrderedDict()
        self._waiting = 0

    def rows(self, spans: Iterable[ReadableSpan]) -> list[Row]:
        steps = []
        for span in spans:
            if span.name in _MODES:
                steps.append(span)
            elif span.parent:
                self._children.setdefault((span.parent.trace_id, span.parent.span_id), []).append(
                    _child(span)
                )
                self._waiting += 1
        rows = sorted(map(self._row, steps), key=lambda row: row.start)
        while self._waiting > _MAX_WAITING:
            self._take(next(iter(self._children)))
        return rows

    def _row(self, span: ReadableSpan) -> Row:
        attributes = span.attributes or {}
        failed = span.status.status_code is StatusCode.ERROR
        return Row(
            mode=_MODES[span.name],
            step=step_number(attributes.get(names.STEP)),
            start=int(span.start_time or 0),
            duration=_duration(span),
            flags=FAILED * failed | SKIPPED * (attributes.get(names.STEP_SKIPPED) is True),
            phases=self._phases(_id(span)),
            loss=_loss(attributes.get(names.LOSS)),
        )

    def _phases(self, step: _Id) -> dict[str, int]:
        """Each phase's own time: a phase within another is taken out of it, so nothing counts twice."""
        spent: Counter[str] = Counter()
        pending: list[tuple[_Id, str | None]] = [(step, None)]
        while pending:
            parent, enclosing = pending.pop()
            for child in self._take(parent):
                if child.phase:
                    spent[child.phase] += child.duration
                    if enclosing:
                        spent[enclosing] -= child.duration
                pending.append((child.id, child.phase or enclosing))
        return {phase: max(time, 0) for phase, time in spent.items()}

    def _take(self, parent: _Id) -> list[_Child]:
        children = self._children.pop(parent, [])
        self._waiting -= len(children)
        return children


def _id(span: ReadableSpan) -> _Id:
    return span.context.trace_id, span.context.span_id


def _duration(span: ReadableSpan) -> int:
    return max(int(span.end_time or 0) - int(span.start_time or 0), 0)


def _child(span: ReadableSpan) -> _Child:
    phase = (span.attributes or {}).get(names.PHASE) or (span.name if span.name in _PHASES else None)
    return _Child(_id(span), None if phase is None else str(phase), _duration(span))


def _loss(value: object) -> float | None:
    """A loss that is not finite travels as text."""
    if isinstance(value, int | float | str):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None
