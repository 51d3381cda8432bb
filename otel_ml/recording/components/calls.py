"""One call of a component. This is the hot path: unless the call is traced, it only leaves its two times."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain
from otel_ml.recording import active
from otel_ml.telemetry.stamps import now

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

    from otel_ml.recording.components.declaring import Component
    from otel_ml.recording.components.ledger import Series

BATCH = 4096
MAX_TRAIL = 256


class Call:
    """The defaults live on the class, and there is no `__init__`, which would cost as much as the rest."""

    series: Series
    trail: list[Call]  # The finished calls inside its pipeline's, in case that turns out slow or fails.
    context: Context  # OpenTelemetry's, as the code inside finds it.
    start: int
    outer: Call | None = None
    end = 0
    before: Context | None = None  # What `context` replaced.
    notable = False  # Its end takes more than its time: any of the next six is in use.
    span: Span | None = None
    kept = False  # It is traced as it runs, and so are the calls inside it.
    error: str | None = None
    first_item = 0  # When a stream first yielded.
    at_end: Callable[[], None] | None = None
    troubled = False  # A call inside it failed.
    silent = False  # It is inside a span that the sampler dropped, or that has enough children.
    parent: Context | None = None  # Of its span, unless that is the outer call's.
    anchor: tuple[int, int] | None = None  # The ids of the span that its part of the trace hangs from.
    size: int | None = None  # Of its batch.
    owner: Any = None  # The object that it is a call of, where a wrapper needs to know.


_call: ContextVar[Call | None] = ContextVar("otel_ml_call", default=None)
innermost, make_innermost = _call.get, _call.set
_marked_step = active.step.get


def current() -> Call | None:
    """The innermost call that is still open. A task may outlive the one that it was started in."""
    call = innermost()
    while call is not None and (call.end or call.series.ledger.closed):
        call = call.outer
    return call


def begin(component: Component) -> Call | None:
    run = active.run
    if run is None or (active.compiling is not None and active.compiling()):
        return None
    ledger, outer, call = run.components, innermost(), Call()
    try:
        if outer is None or (outer := current()) is None:
            if component.mode is None and _marked_step() is not None and (step := run.current()):
                component = component.in_mode(step.mode)
            call.series = series = ledger.pipelines.get(component.key) or ledger.find(component, None)
            call.trail = []
            series.skip -= 1
            outside, call.context, call.silent = series.surroundings
            if series.skip < 0 or ledger.context() is not outside:
                ledger.tracing.enter(call)
            elif call.context is not outside:
                call.before = outside
                ledger.attach(call.context)
        else:
            call.series = outer.series.stages.get(component.key) or ledger.find(component, outer.series)
            call.outer, call.trail = outer, outer.trail
            call.context = context = ledger.context()
            if outer.kept or context is not outer.context:
                ledger.tracing.enter(call)
    except Exception as error:
        contain(error, "beginning a component's call")
        return None
    make_innermost(call)
    call.start = now()
    return call


def end(call: Call, error: BaseException | None = None) -> None:
    call.end = at = now()
    series, outer, took = call.series, call.outer, at - call.start
    if innermost() is call or _encloses(call):
        make_innermost(outer)
        if call.before is not None:
            series.ledger.attach(call.before)
    if call.notable or error is not None or took > series.slow:
        series.ledger.finish(call, error)
    else:
        series.durations.append(took)
        if len(series.durations) >= BATCH:
            series.ledger.relieve(len(series.durations))
    if outer is not None:
        if len(call.trail) < MAX_TRAIL:
            call.trail.append(call)
    elif call.trail:
        call.trail.clear()  # Or they would wait for the garbage collector.


def _encloses(call: Call) -> bool:
    """Whether it is open here, beneath a generator's block. If not, another task or thread is ending it."""
    inner = innermost()
    while inner is not None and inner is not call:
        inner = inner.outer
    return inner is call
