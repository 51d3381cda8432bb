"""Cuts a run off from the process around it, and puts everything back afterwards."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from otel_ml import _faults
from otel_ml.adapters import session
from otel_ml.recording.options import Options
from otel_ml.settings import SettingError
from otel_ml.store.launch import Identity, Origin
from otel_ml.testing._captured import Captured
from otel_ml.testing._clock import Clock
from otel_ml.testing._memory import Memory

_RUN_ID = "test"
_DESTINATIONS = ("out_dir", "tracer_provider", "meter_provider", "profile_steps")
_VARIABLES = ("OTEL_", "SMDEBUG_")


@contextmanager
def capture(**settings: Any) -> Iterator[Captured]:
    """Record the block in memory, so that the same program gives the same data every time.

    It takes the settings of `init`, except those that name a destination. Every step and call is traced,
    and the run's id is "test". An error in otel-ml, an adapter or a rule is raised, and not contained.

    Inside the block, `OTEL_*` variables are unset, `init` and `shutdown` change nothing, and a run that was
    under way is set aside.

    Raises:
        SettingError: A ValueError that names the setting and what it allows.
    """
    memory, clock = Memory(), Clock()
    with _without_variables(), _raising_errors():
        with session.set_aside(), clock.installed(), session.sandboxed(_options(settings, memory)) as run:
            yield Captured(run, memory, clock)
        for error_of_a_rule in run.recorder.pipeline.diagnosing.errors.values():
            raise error_of_a_rule


def _options(given: dict[str, Any], memory: Memory) -> Options:
    for key in _DESTINATIONS:
        if given.get(key) is not None:
            raise SettingError(f"capture records in memory, so it takes no {key}")
    options = Options.of(given)
    settings = replace(options.settings, quiet=True, trace_interval=options.settings.trace_interval or 1)
    settings = replace(settings, out_dir=None, profile_steps=None)  # A config file may name them.
    return replace(options, settings=settings, origin=_Alone(settings.run_id or _RUN_ID), sandbox=memory)


class _Alone(Origin):
    """The first of one rank, whatever a launcher's variables or a process group say."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self._identity = Identity(run_id, launch=run_id)

    def identity(self) -> Identity:
        return self._identity

    def is_outdated(self) -> bool:
        return False


@contextmanager
def _without_variables() -> Iterator[None]:
    """The SDK reads them too, and so would a child process."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_VARIABLES)}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _raising_errors() -> Iterator[None]:
    """Where they happen, and again at the end if a framework or the test has swallowed one."""
    before = _faults.strict, _faults.raised
    _faults.strict, _faults.raised = True, []
    try:
        yield
        if _faults.raised:
            raise _faults.raised[0]
    finally:
        _faults.strict, _faults.raised = before
