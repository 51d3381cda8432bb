"""A run's components: their series, and the batches in which their calls are counted."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from array import array
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from otel_ml._faults import contain, warn_once
from otel_ml.recording.components import calls
from otel_ml.recording.components.calls import BATCH, Call
from otel_ml.recording.components.declaring import Component
from otel_ml.store.fork_gate import Gate
from otel_ml.telemetry.stamps import OTHER
from otel_ml.telemetry.step import PREDICT, TRAIN

if TYPE_CHECKING:
    from otel_ml.recording.components.totals import Totals
    from otel_ml.recording.components.tracing import Tracing
    from otel_ml.recording.recorder import Activity, Recorder
    from otel_ml.store.components import ComponentStats
    from otel_ml.telemetry.aggregation import Example

MAX_SERIES = 500
OVERFLOW = Component("overflow")
_MOST_WAITING = 8 * BATCH  # Calls of one series, before a caller waits for its turn to count them.
_IMPORTING = Gate()  # A child that is forked meanwhile would wait for the imports' locks for ever.


class Series:
    """The calls of one component, in one pipeline and mode, that have yet to be counted."""

    def __init__(
        self, ledger: Ledger, component: Component, pipeline: str, mode: str, recursive: bool
    ) -> None:
        self.ledger, self.component = ledger, component
        self.pipeline, self.name, self.mode = pipeline, component.name, mode
        self.recursive = recursive  # They are inside others of the same name, whose time includes theirs.
        self.stages: dict[str, Series] = {}  # What is called inside it, by the component's key.
        self.durations = array("Q")  # Unsigned, which is much the faster to append to.
        self.first_items = array("Q")
        self.notable: list[tuple[int, str | None, Example | None]] = []  # Failed, or with a span.

        # For `Tracing`, where it is a pipeline.
        self.skip = 0  # Calls to go until it is asked again.
        self.slow = sys.maxsize
        # The context of the latest call that was not kept, and its `before`, `context` and `silent`.
        self.surroundings: tuple[Any, Any, Any, bool] = (None, None, None, False)


class Ledger:
    """Thread-safe. It imports nothing heavy until a component is called."""

    tracing: Tracing
    _totals: Totals
    last_stats: ClassVar[list[ComponentStats]] = []  # Of the run that ended last.

    def __init__(self, recorder: Recorder) -> None:
        self.pipelines: dict[str, Series] = {}  # By the component's key.
        self.in_use = self.closed = False
        self._recorder = recorder
        self._series: dict[tuple[str, str, str, str | None, bool], Series] = {}
        self._lock = threading.RLock()
        self._counting = False
        _ledgers.add(self)

    def find(self, component: Component, outer: Call | None) -> Series:
        if not self.in_use:
            with _IMPORTING.closed():
                self._start()
        mode = component.mode or (PREDICT if outer is None else outer.series.mode)
        pipeline = component.name if outer is None else outer.series.pipeline
        recursive = _is_under(outer, component.name, mode)
        key = pipeline, component.name, mode, component.histogram, recursive
        with self._lock:
            if key not in self._series and len(self._series) >= MAX_SERIES:
                return self._overflow(component, mode)
            series = self._series.get(key) or Series(self, component, pipeline, mode, recursive)
            self._series[key] = series
        known = self.pipelines if outer is None else outer.series.stages
        if len(known) < 2 * MAX_SERIES:
            known[component.key] = series
        if component.buckets != series.component.buckets:
            warn_once(("buckets", key), f"{component.name!r} has two lists of buckets, and keeps the first")
        return series

    def finish(self, call: Call, error: BaseException | None) -> None:
        """The end of a call that needs more than its time noted."""
        if self.closed:  # Its run has ended, or is that of the process that this one was forked from.
            return
        series, took, example = call.series, call.end - call.start, None
        if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
            call.error = type(error).__name__
        try:
            if call.at_end is not None:
                call.at_end()
                call.at_end = None
            example = self.tracing.leave(call)
        except Exception as ours:
            contain(ours, "ending a component's call")
        if call.first_item:
            series.first_items.append(call.first_item - call.start)
        if call.error is None and example is None:
            series.durations.append(took)
        else:
            series.notable.append((took, call.error, example))
        heavy = max(len(series.notable), len(self.tracing.ended))
        if (waiting := len(series.durations) + 32 * heavy) >= BATCH:
            self.relieve(waiting)

    def relieve(self, waiting: int) -> None:
        """Count on the caller's thread, unless another is at work: a request should not queue behind it."""
        if not self.closed and self._recorder.lock.acquire(blocking=waiting >= _MOST_WAITING):
            try:
                self._count()
            finally:
                self._recorder.lock.release()

    def drain(self, *, ended: bool = False) -> None:
        """Count every finished call, and store the totals."""
        if self.in_use and not self.closed:
            with self._recorder.lock:
                self._count()
                self._totals.store(ended=ended)

    def stats(self) -> list[ComponentStats]:
        if not self.in_use:
            return []
        with self._recorder.lock:
            if not self.closed:
                self._count()
            return self._totals.stats()

    def final_stats(self) -> list[ComponentStats]:
        """For the summary at the end: with the calls of child processes, where those are on disk."""
        from otel_ml.store import components
        from otel_ml.store.folder import is_s3

        folder = self._recorder.pipeline.folder
        if folder is not None and folder.written and self._recorder.options.origin.has_children:
            with suppress(OSError):
                if not is_s3(location := folder.writer.location)[0]:
                    return components.read_attempt(location) or self.stats()
        return self.stats()

    def is_idle(self, of_steps: Activity | None) -> bool:
        """A service may wait for requests, so its heartbeat ages only while a step is under way."""
        last = self._recorder.last
        serving = last is not None and last.nests is not None and last.mode != TRAIN
        return self.in_use and (of_steps is None or (serving and of_steps.phase == OTHER))

    def close(self) -> None:
        self.drain(ended=True)
        self.closed = True
        Ledger.last_stats = self.stats()

    def _start(self) -> None:
        from otel_ml.recording.components.totals import Totals
        from otel_ml.recording.components.tracing import Tracing, is_sampled_out
        from otel_ml.telemetry.private import context_access

        with self._recorder.lock:
            if not self.in_use:
                self._recorder.pipeline.begin()
                calls.get_context, calls.attach = context_access()
                calls.is_sampled_out = is_sampled_out
                self.tracing, self._totals = Tracing(self._recorder), Totals(self._recorder.pipeline)
                self.in_use = True

    def _overflow(self, component: Component, mode: str) -> Series:
        key = OVERFLOW.name, OVERFLOW.name, mode, OVERFLOW.histogram, False
        if key not in self._series:
            self._series[key] = Series(self, OVERFLOW, OVERFLOW.name, mode, recursive=False)
            warn_once(
                "components",
                f"there are over {MAX_SERIES} components, so {component.name!r} and later ones count as "
                f"{OVERFLOW.name!r}. A component's name should not be built from a request",
            )
        return self._series[key]

    def _count(self) -> None:
        if self._counting:  # The garbage collector has ended a stream meanwhile.
            return
        self._counting = True
        try:
            counted = self._totals.count(list(self._series.values()))
            self.tracing.hand_over(counted)
        except Exception as error:
            contain(error, "counting components' calls")
        finally:
            self._counting = False


def _is_under(call: Call | None, name: str, mode: str) -> bool:
    """Whether a call that is counted under this name is open. Only a stage's first call from another asks."""
    while call is not None:
        if (call.series.name, call.series.mode) == (name, mode) and call.series.component.histogram:
            return True
        call = call.outer
    return False


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _after_fork() -> None:
    """The calls that the child inherits, open or finished, are its parent's to report."""
    for ledger in list(_ledgers):
        ledger.closed = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
