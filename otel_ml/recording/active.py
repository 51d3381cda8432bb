"""The run that is being recorded, if any, and the step that each thread or task has marked."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_ml.recording.run import MarkedStep, Run

run: Run | None = None
step: ContextVar[MarkedStep | None] = ContextVar("otel_ml_step", default=None)

# Set by an adapter: true while a compiler traces the program, when we must do nothing that it can see.
compiling: Callable[[], bool] | None = None
