"""A step that has nothing but its times is kept as a few bytes, and its objects are freed while still warm.

A row is 64-bit integers: the step's number, its global number, its start and its end, and then its stamps.
"""

from __future__ import annotations

import struct

from otel_ml.telemetry.step import Step

HEAD = 4
_PACKERS = [struct.Struct(f"{HEAD + length}q").pack for length in range(65)]


def pack(step: Step) -> bytes:
    stamps = step.stamps
    try:
        return _PACKERS[len(stamps)](step.number, step.global_number, step.start, step.end, *stamps)
    except (IndexError, struct.error):  # There are many, or a thread that outlived the step has added one.
        values = (step.number, step.global_number, step.start, step.end, *stamps)
        return struct.pack(f"{len(values)}q", *values)


def unpack(row: bytes, mode: str) -> Step:
    step = Step(0)
    step.mode = mode
    step.number, step.global_number, step.start, step.end, *step.stamps = memoryview(row).cast("q")
    return step
