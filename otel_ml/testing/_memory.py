"""Keeps what a captured run records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from opentelemetry.sdk.trace import ReadableSpan

from otel_ml.recording.measuring import Due
from otel_ml.store.table import StepBlock
from otel_ml.telemetry.aggregation import Point
from otel_ml.telemetry.outbox import Charge
from otel_ml.telemetry.sending.channels import Channel
from otel_ml.telemetry.step import Step
from otel_ml.telemetry.views import Stream
from otel_ml.tensors import Summary, summarize
from otel_ml.testing._clock import RESOLUTION


class _Spans(Channel):
    def __init__(self) -> None:
        super().__init__("traces")
        self.spans: list[ReadableSpan] = []

    def add(self, items: Sequence[Any], charge: Charge | None) -> None:
        self.spans += items


class _Points(Channel):
    def __init__(self) -> None:
        super().__init__("metrics")
        self.of_steps: list[tuple[Stream, Point]] = []
        self.totals: dict[int, tuple[Stream, Point]] = {}  # Each series' latest.

    def add(self, items: Sequence[Any], charge: Charge | None) -> None:
        for stream, point in items:
            if stream.form == "last" or stream.snapshots:
                self.of_steps.append((stream, point))
            else:
                self.totals[id(point.attributes)] = stream, point


class Memory:
    """A `Sandbox`."""

    def __init__(self) -> None:
        self.channels = self.traces, self.metrics = _Spans(), _Points()
        self.blocks: list[StepBlock] = []
        self.summaries: dict[tuple[str, str, int], Summary] = {}  # By mode, name and step.

    def take_steps(self, block: StepBlock) -> None:
        for column in (block.durations, *block.phases.values()):
            column -= np.maximum(column, 0) % RESOLUTION  # An absent phase is negative, and stays so.
        self.blocks.append(block)

    def take_tensors(self, step: Step, due: Due) -> None:
        for reading, use in due:
            key = step.mode, reading.name, step.number
            if reading.summary is not None and use.measured:
                self.summaries[key] = reading.summary
            elif use.raw and reading.raw is not None and reading.raw.dtype.kind not in "SU":
                self.summaries[key] = summarize(reading.raw)  # Some collections are only ever saved whole.

    def __reduce__(self) -> NoReturn:
        raise TypeError("a captured run stays in its process")  # So no spawned child is invited to it.
