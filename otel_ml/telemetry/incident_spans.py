"""A stall or a failure as a span of its own, in its step's trace: the step itself may never end."""

from __future__ import annotations

from opentelemetry.trace import StatusCode

from otel_ml.store.notes import Note
from otel_ml.telemetry import names
from otel_ml.telemetry.spans import StepTracer
from otel_ml.telemetry.step import TRAIN, Step


def emit(tracer: StepTracer, note: Note, at: int, epoch: int) -> None:
    """`at` is a stamp. An exception's message may quote the program's inputs, so it is left out."""
    data = note.data
    if note.step is None and data.get("cause") in ("signal", "interrupt"):
        return  # The usual end of a server.
    about = Step(at - int(data.get("seconds", 0) * 1e9))
    about.mode, about.number = note.mode or TRAIN, -1 if note.step is None else note.step
    span = tracer.begin(about, sure=note.step is not None)
    span.update_name(note.kind)
    attributes = {
        names.INCIDENT_PHASE: data["phase"],
        names.STALL_WAITING: data.get("waiting"),
        names.ERROR_TYPE: data.get("error"),
        names.STACK: "\n".join(data["stack"]),
    }
    span.set_attributes({key: value for key, value in attributes.items() if value is not None})
    if not (data.get("handled") or data.get("waiting")):
        span.set_status(StatusCode.ERROR, data.get("error", "stalled"))
    span.end(at + epoch)
