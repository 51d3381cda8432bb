"""Replays of a CUDA graph. They call nothing else that we see, and the host returns from them at once."""

from __future__ import annotations

from typing import Any

from otel_ml.adapters.pytorch.context import Context
from otel_ml.adapters.pytorch.wrapping import End
from otel_ml.telemetry.stamps import now


def replay(context: Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
    """So that the step and the phase that are marked around one last as long as the device takes."""
    clock, step = context.devices.clock, context.run.current()
    if clock is None or step is None or context.nesting.mute:  # A compiled model's call has its own marks.
        return None
    clock.mark(step, now())
    return lambda result, error: clock.mark(step, now())
