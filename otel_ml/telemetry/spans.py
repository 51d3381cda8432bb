"""A finished step is replayed as SDK spans: one small trace a step."""

from __future__ import annotations

import hashlib
import random
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import IdGenerator

from otel_ml._text import finite_or_text
from otel_ml._version import __version__
from otel_ml.store.launch import Identity
from otel_ml.telemetry import names, private
from otel_ml.telemetry.stamps import OTHER, PAUSE, PHASE_NAMES, Interval, intervals, precedence
from otel_ml.telemetry.step import BATCH_SIZE, EVAL, LOSS, PREDICT, Step

MAX_CHILDREN = 256
_NO_PARENT = Context()
_trace_id: ContextVar[int] = ContextVar("otel_ml_trace_id", default=0)


class _Ids(IdGenerator):
    """The SDK's generator draws from the global `random`, which would shift the user's seeded sequence."""

    def __init__(self) -> None:
        self._random = random.Random()

    def generate_span_id(self) -> int:
        return self._random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return _trace_id.get() or self._random.getrandbits(128) or 1


class StepTracer:
    """Beginning a span exports nothing, so it can be done on the program's thread and the rest on another."""

    def __init__(self, provider: trace.TracerProvider, identity: Identity, epoch: int) -> None:
        self.tracer = provider.get_tracer(names.SCOPE, __version__)
        private.set_id_generator(self.tracer, _Ids())
        self._identity = identity
        self._epoch = epoch
        self.attempt = 1  # In the run folder. Where a run id is reused, nothing else may tell launches apart.

    def begin(self, step: Step, *, sure: bool = True) -> trace.Span:
        """A step that is not `sure` of its mode and number gets a trace that is certainly its own."""
        parent, links = _NO_PARENT, []
        if step.caller is not None and (step.mode == PREDICT or (step.mode == EVAL and step.nests)):
            parent = trace.set_span_in_context(trace.NonRecordingSpan(step.caller), _NO_PARENT)
        elif step.caller is not None:
            links = [trace.Link(step.caller)]
        token = _trace_id.set(self._derived_trace_id(step) if sure else 0)
        try:
            return self.tracer.start_span(
                names.step_span(step.mode) if step.counts else names.FINDING,
                parent,
                attributes=self._attributes(step),
                links=links,
                start_time=step.start + self._epoch,
            )
        finally:
            _trace_id.reset(token)

    def finish(self, step: Step, root: trace.Span) -> None:
        if root.is_recording():
            if root in step.live:
                root.update_name(names.step_span(step.mode))
                root.set_attributes(self._attributes(step))
            if step.error:
                root.set_status(trace.StatusCode.ERROR, step.error)
            for name, attributes in step.events:
                root.add_event(name, attributes, step.end + self._epoch)
            self._add_phases(step, root)
        root.end(step.end + self._epoch)

    def abandon(self, span: trace.Span, end: int) -> None:
        """What it was begun for is no step of its own, but the application's spans need their parent."""
        span.update_name(OTHER)
        span.set_attribute(names.STEP, -1)  # An attribute cannot be taken back.
        span.end(end + self._epoch)

    def _derived_trace_id(self, step: Step) -> int:
        """The same on every rank, so that they land in one trace without talking."""
        who = self._identity
        key = repr((who.run_id, who.launch, self.attempt, who.child, step.mode, step.number)).encode()
        return int.from_bytes(hashlib.blake2b(key, digest_size=16).digest(), "big")

    def _attributes(self, step: Step) -> dict[str, Any]:
        attributes: dict[str, Any] = {
            names.RUN_ID: self._identity.run_id,
            names.RANK: self._identity.rank,
            names.MODE: step.mode,
            names.STEP: step.number,
        }
        if (loss := step.scalars.get(LOSS)) is not None:
            # Jaeger accepts a NaN or an infinity, and then fails every query that finds it.
            attributes[names.LOSS] = finite_or_text(loss)
        if 0 <= (batch_size := step.scalars.get(BATCH_SIZE, -1)) < 2**63:
            attributes[names.BATCH_SIZE] = int(batch_size)
        if step.profile:
            attributes[names.PROFILE_FILE] = step.profile
        if step.skipped:
            attributes[names.STEP_SKIPPED] = True
        if step.error:
            attributes[names.ERROR_TYPE] = step.error
        return attributes

    def _add_phases(self, step: Step, root: trace.Span) -> None:
        enclosing = [(step.end, trace.set_span_in_context(root, _NO_PARENT))]
        shown = _shown(intervals(step.stamps, step.start, step.end))
        failed = [phase for phase in shown if phase.code == step.failed_phase()][-1:] if step.error else []
        for phase in shown[:MAX_CHILDREN]:
            while phase.end > enclosing[-1][0]:
                enclosing.pop()
            name = PHASE_NAMES[phase.code]
            span = self.tracer.start_span(
                name, enclosing[-1][1], attributes={names.PHASE: name}, start_time=phase.start + self._epoch
            )
            if step.error and phase in failed:
                span.set_attribute(names.ERROR_TYPE, step.error)
                span.set_status(trace.StatusCode.ERROR, step.error)
            span.end(phase.end + self._epoch)
            enclosing.append((phase.end, trace.set_span_in_context(span, _NO_PARENT)))


def _shown(phases: list[Interval]) -> list[Interval]:
    """Leave out what an adapter saw inside a phase marked by hand, and join its repeats.

    So a model and its loss function make one `forward`, and so do the thousand calls of a recurrent cell.
    """
    shown: list[Interval] = []
    covered_until = 0
    for phase in phases:
        if precedence(phase.code):
            covered_until = max(covered_until, phase.end)
            shown.append(phase)
        elif phase.end <= covered_until:
            continue
        elif shown and shown[-1].code == phase.code:
            shown[-1] = shown[-1]._replace(end=max(shown[-1].end, phase.end))
        else:
            shown.append(phase)
    return [phase for phase in shown if phase.code != PAUSE]
