"""A step that begins inside a component is part of that one's trace, unless it trains."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from otel_ml.recording.components.calls import current
from otel_ml.telemetry.step import TRAIN, Step

if TYPE_CHECKING:
    from otel_ml.recording.loop import Loop
    from otel_ml.recording.passes import Pass
    from otel_ml.recording.picking import Mask
    from otel_ml.store.table import StepBlock


def adopt(step: Step) -> None:
    """Its `caller` has been set, if the application has a span open."""
    if (call := current()) is None:
        return
    if step.caller is None and call.kept and call.span is not None:
        step.caller = call.span.get_span_context()
    sampled = step.caller is not None and step.caller.trace_flags.sampled
    step.nests, step.has_values = sampled and call.series.ledger.tracing.has_room(call), True


def adopt_pass(work: Pass, loop: Loop) -> None:
    if (call := current()) is not None:
        adopt(work)
        call.at_end, call.notable = (
            partial(_settle, work, loop, call.series.mode, threading.get_ident()),
            True,
        )


def follow_components(traced: Mask, block: StepBlock, steps: Sequence[Step]) -> Mask:
    """A step is traced just when its component is, or it would be a trace of its own."""
    for step in steps:
        if step.nests is not None and step.counts and step.mode != TRAIN:
            traced[block.steps == step.number] = step.nests
    return traced


def _settle(work: Pass, loop: Loop, mode: str, thread: int) -> None:
    """Otherwise a service's step would wait for the next request, and take in that one's other models."""
    if loop.work is not work or not work.worked or thread != threading.get_ident():
        return
    if not (work.fed or work.learns):
        work.sealed = mode
    # In a program that trains, a loss or a backward pass may yet follow.
    if not (work.learns or loop.pending or loop.habits.trained or loop.habits.updaters):
        loop.flush()
