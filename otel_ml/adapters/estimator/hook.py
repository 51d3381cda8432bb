"""The `SessionRunHook` that records, whether the adapter or the user attached it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from otel_ml.adapters.estimator.description import Description
from otel_ml.adapters.estimator.steps import Steps
from otel_ml.adapters.wrapping import containing
from otel_ml.recording.run import Run
from otel_ml.telemetry.step import PREDICT

safely = containing("watching an Estimator")


class Sessions:
    """The sessions that are being recorded. Each belongs to the first of our hooks that it calls."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._open: weakref.WeakKeyDictionary[Any, tuple[Hook, Steps]] = weakref.WeakKeyDictionary()

    def open(self, session: Any, coordinator: Any, hook: Hook, description: Description) -> None:
        if session not in self._open:
            steps = Steps(self._run, description)
            self._open[session] = hook, steps
            if coordinator is not None:
                coordinator.register_thread(_Closing(steps))

    def steps_of(self, session: Any, hook: Hook) -> Steps | None:
        owner, steps = self._open.get(session, (None, None))
        return steps if owner is hook else None

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close(None)


class _Closing:
    """No hook hears of an error. But a session, however it closes, asks after its coordinator's threads."""

    name = "otel-ml"

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def is_alive(self) -> bool:
        safely(self._steps.close, sys.exc_info()[1])
        return False


class Hook(tf.compat.v1.train.SessionRunHook):
    """It keeps nothing of a session, so one may serve several at once, as in `train_and_evaluate`."""

    def __init__(self, find_sessions: Callable[[], Sessions | None]) -> None:
        self._find_sessions = find_sessions

    def after_create_session(self, session: Any, coord: Any) -> None:
        if (sessions := self._find_sessions()) is not None:
            safely(sessions.open, session, coord, self, self._description())

    def before_run(self, run_context: Any) -> Any:
        if (steps := self._steps_of(run_context.session)) is None:
            return None
        wanted = safely(steps.before_run, run_context.session, run_context.original_args.fetches)
        return None if wanted is None else tf.compat.v1.train.SessionRunArgs(wanted)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if (steps := self._steps_of(run_context.session)) is not None:
            safely(steps.after_run, run_values.results)
            if self._ends_step(steps):
                safely(steps.end)

    def end(self, session: Any) -> None:
        if (steps := self._steps_of(session)) is not None:
            safely(steps.close, None)

    def _steps_of(self, session: Any) -> Steps | None:
        sessions = self._find_sessions()
        return None if sessions is None else sessions.steps_of(session, self)

    def _description(self) -> Description:
        return Description()

    def _ends_step(self, steps: Steps) -> bool:
        return True


class FirstHook(Hook):
    """The adapter's. It comes first, so that it has a NaN loss before another hook raises over it.

    Its steps last from one `should_stop` to the next. So they take in the other hooks, and a profiler that
    starts or stops with a step does so outside the marker that Estimator puts around it.
    """

    def __init__(self, find_sessions: Callable[[], Sessions | None], description: Description) -> None:
        super().__init__(find_sessions)
        self._known = description
        self._session: Callable[[], Any] = lambda: None

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._session = weakref.ref(session)
        super().after_create_session(session, coord)

    def between_runs(self, stopping: bool) -> None:
        session = self._session()
        if session is not None and (steps := self._steps_of(session)) is not None:
            steps.end()
            if not stopping:
                steps.begin(session)

    def _description(self) -> Description:
        return self._known

    def _ends_step(self, steps: Steps) -> bool:
        return steps.mode == PREDICT
