"""One call of a component. This is the hot path: unless the call is traced, it only leaves its two times."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from otel_ml._faults import contain
from otel_ml.recording import active
from otel_ml.recording.decorating import unconverted
from otel_ml.telemetry.stamps import now

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span

    from otel_ml.recording.components.declaring import Component
    from otel_ml.recording.components.ledger import Series

BATCH = 16_384
MAX_TRAIL = 256


class Call:
    """What every call needs is in slots. `begin` fills those itself: an `__init__` would add a tenth."""

    __slots__ = (
        "__dict__", "before", "context", "end", "kept", "notable", "outer", "owner", "series",
        "silent", "start", "trail",
    )  # fmt: skip

    series: Series
    outer: Call | None
    owner: Any  # The object that it is a call of, where a wrapper needs to know.
    start: int
    end: int  # 0 until then.
    trail: list[Call]  # The finished calls inside its pipeline's, in case that turns out slow or fails.
    context: Context  # OpenTelemetry's, as the code inside finds it.
    before: Context | None  # What `context` replaced.
    kept: bool  # It is traced as it runs, and so are the calls inside it.
    silent: bool  # It is inside a span that the sampler dropped, or that has enough children.
    notable: bool  # Its end takes more than its time: any of the next five is in use.

    span: Span | None = None
    error: str | None = None
    first_item = 0  # When a stream first yielded.
    at_end: Callable[[], None] | None = None
    troubled = False  # A call inside it failed.
    parent: Context | None = None  # Of its span, unless that is the outer call's.
    anchor: tuple[int, int] | None = None  # The ids of the span that its part of the trace hangs from.
    size: int | None = None  # Of its batch.


_call: ContextVar[Call | None] = ContextVar("otel_ml_call", default=None)
innermost, make_innermost = _call.get, _call.set
_marked_step = active.step.get

# OpenTelemetry's `get_current` and `attach`, and one of `tracing`'s. They are imported at the first call.
get_context: Any = None
attach: Any = None
is_sampled_out: Any = None


def current() -> Call | None:
    """The innermost call that is still open. A task may outlive the one that it was started in."""
    call = innermost()
    while call is not None and (call.end or call.series.ledger.closed):
        call = call.outer
    return call


@unconverted
def begin(component: Component, owner: object = None) -> Call | None:
    """None if nothing is recorded, or if a call of the same `owner` is open."""
    run = active.run
    if run is None or (active.compiling is not None and active.compiling()):
        return None
    ledger, outer = run.components, innermost()
    call = Call()
    call.kept = call.notable = False
    call.end, call.owner = 0, owner
    try:
        if outer is not None and (outer.end or outer.series.ledger is not ledger):
            outer = None if outer.end and outer.outer is None else current()
        call.outer = outer
        if outer is None:
            if _marked_step() is not None and component.mode is None and (step := run.current()):
                component = component.in_mode(step.mode)
            try:
                call.series = series = ledger.pipelines[component.key]
            except KeyError:
                call.series = series = ledger.find(component, None)
            call.trail = []
            outside, call.before, call.context, call.silent = series.surroundings
            if (context := get_context()) is outside:
                series.skip = skip = series.skip - 1
                if skip < 0 and not call.silent:
                    ledger.tracing.enter(call)
                elif call.before is not None:
                    attach(call.context)
            elif is_sampled_out(context):  # As most of a server's requests are.
                call.before, call.context, call.silent = None, context, True
            else:
                series.skip -= 1
                ledger.tracing.enter(call)
        elif owner is not None and is_inside(outer, owner):
            return None
        else:
            call.series = outer.series.stages.get(component.key) or ledger.find(component, outer)
            call.trail, call.before, call.silent = outer.trail, None, False
            call.context = context = get_context()
            if outer.kept or context is not outer.context:
                ledger.tracing.enter(call)
    except Exception as error:
        contain(error, "beginning a component's call")
        return None
    make_innermost(call)
    call.start = now()
    return call


@unconverted
def end(call: Call, error: BaseException | None = None) -> None:
    call.end = at = now()
    series, outer = call.series, call.outer
    took = at - call.start
    if (inner := innermost()) is call or _encloses(call):
        # A pipeline's call that has ended stands for none as well as None does, and setting takes longest.
        if outer is not None or inner is not call:
            make_innermost(outer)
        if call.before is not None:
            attach(call.before)
    if call.notable or error is not None or took > series.slow:
        series.ledger.finish(call, error)
    else:
        (durations := series.durations).append(took)
        if len(durations) >= BATCH:
            series.ledger.relieve(len(durations))
    if outer is not None:
        if len(call.trail) < MAX_TRAIL:
            call.trail.append(call)
        return
    call.owner = None
    if call.trail:
        call.trail.clear()  # Or they would wait for the garbage collector.


def is_inside(call: Call | None, owner: object) -> bool:
    while call is not None and call.owner is not owner:
        call = call.outer
    return call is not None


def _encloses(call: Call) -> bool:
    """Whether it is open here, beneath a generator's block. If not, another task or thread is ending it."""
    inner = innermost()
    while inner is not None and inner is not call:
        inner = inner.outer
    return inner is call
