"""The cold path: a batch of finished steps goes to the step table, the metrics, the traces and the files."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from otel_ml._faults import warn_once
from otel_ml.recording import measuring
from otel_ml.recording.budget import Budget
from otel_ml.recording.catalog import Catalog
from otel_ml.recording.components.steps import follow_components
from otel_ml.recording.diagnosing import Diagnosing
from otel_ml.recording.folder import Folder
from otel_ml.recording.lane import Lane
from otel_ml.recording.last_steps import LastSteps
from otel_ml.recording.picking import Mask, Picker, telling_steps
from otel_ml.recording.report import Outcome, Tally
from otel_ml.recording.settling import settle
from otel_ml.recording.vitals import Vitals
from otel_ml.store.incidents import Incidents
from otel_ml.store.launch import server_master
from otel_ml.store.notes import Note
from otel_ml.store.table import StepBlock
from otel_ml.telemetry.aggregation import Example, Examples
from otel_ml.telemetry.destinations import Destinations
from otel_ml.telemetry.meters import Meter
from otel_ml.telemetry.rows import pack, unpack
from otel_ml.telemetry.sending import variables
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import Afterthought, Step
from otel_ml.telemetry.table import tabulate
from otel_ml.telemetry.views import Views

if TYPE_CHECKING:
    from otel_ml.recording.recorder import Activity, Recorder

_TRIAL_CALLS = 8


class Pipeline:
    """Not thread-safe: the recorder lets one thread in at a time."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, options = recorder, recorder.options
        self._settings, self._identity = settings, identity = options.settings, options.origin.settle()
        self._sandbox = sandbox = options.sandbox
        self._epoch = 0 if sandbox else time.time_ns() - now()
        views = Views(options.views)
        self.budget = Budget(unlimited=sandbox is not None)
        providers: Any = {"traces": options.tracer_provider, "metrics": options.meter_provider}
        self.destinations = Destinations(
            identity,
            self._epoch,
            views,
            providers,
            settings.max_series,
            recorder,
            sandbox.channels if sandbox else None,
        )
        self.catalog = Catalog(settings, dropped=lambda instrument: not views.streams(instrument))
        if options.views and self.destinations.shares_metrics:
            warn_once("views", "views= cannot apply to your MeterProvider: give the Views to that provider")
        self.ended_on: str | None = None  # The type of the exception that ends the program.
        self.incidents, self._last_steps = Incidents(), LastSteps()
        self.folder: Folder | None = None
        if settings.out_dir or settings.profile_steps or self.destinations.wants_folder:
            self.folder = Folder(options, self.catalog)
            self.destinations.number_attempt_by(self.folder.writer)
        self._pickers: dict[str, Picker] = {}
        self._tally = Tally()
        self.diagnosing = Diagnosing(recorder, self, identity.worker)
        self._hyperparameters: Mapping[str, Any] = {}
        self._vitals = None if sandbox else Vitals()
        self._exemplars = variables.text("OTEL_METRICS_EXEMPLAR_FILTER").lower() != "always_off"
        self.recorded = False  # Whether anything has been, since a heartbeat alone makes no run.

    def process(
        self,
        batches: Mapping[Lane, Sequence[Step | bytes]],
        notes: list[Note],
        hyperparameters: Mapping[str, Any],
    ) -> None:
        self.begin()
        detailed = [
            step for lane, batch in batches.items() for step in self._process_mode(lane.mode, batch, notes)
        ]
        for step in sorted(detailed, key=lambda step: step.end):
            self._detail(step)
        self.diagnosing.conclude(notes)
        summarised = any(step.due for step in detailed)
        for lane in batches:
            self._pace_summaries(lane)
        if self.folder is not None:
            self.folder.write_collections()
            if notes:
                self.folder.append_notes(notes)
            if hyperparameters != self._hyperparameters:
                self._hyperparameters = dict(hyperparameters)
                self.folder.write_hyperparameters(hyperparameters)
        self.destinations.publish((self.budget.summaries if summarised else self.budget.points).charge)

    def file_undecided(self, steps: Sequence[Step]) -> None:
        """Copies of steps, for the run folder alone. A trial call or two does not create that folder."""
        if self.folder is None or not (self.recorded or len(steps) > _TRIAL_CALLS):
            return
        by_mode: dict[str, list[Step]] = {}
        for step in steps:
            settle(step, self.catalog)
            by_mode.setdefault(step.mode, []).append(step)
        blocks = [tabulate(mode, list(map(pack, own)), own, self._epoch) for mode, own in by_mode.items()]
        self.folder.write_undecided(blocks)

    def begin(self) -> None:
        """There is something to record."""
        if self.folder is not None and not self.recorded:  # Not sooner, or a heartbeat would make it.
            self.destinations.add_folder(self.folder.writer, self.folder.outbox)
        self.recorded = True

    def usual_seconds(self, mode: str) -> float | None:
        """The median of the mode's recent steps, if it has had any."""
        return picker.usual_seconds if (picker := self._pickers.get(mode)) else None

    def dropped(self) -> dict[str, int]:
        """How much of each kind was lost so far. Kinds with no loss are left out."""
        left_out = max((len(meter.cap.left_out) for meter in self.destinations.meters), default=0)
        counts = self.destinations.dropped() | (self.folder.dropped() if self.folder else {})
        return {key: count for key, count in (counts | {"series": left_out}).items() if count}

    def trace_incident(self, note: Note) -> None:
        """A stall or a failure, and the steps that led up to it."""
        self._trace(dict(enumerate(self._last_steps.take())))
        self.destinations.trace_incident(note)

    def picks_ahead(self, mode: str, number: int) -> bool:
        return self._picker(mode).ahead(number)

    def send(self, activity: Activity | None) -> None:
        """What is due. With no `activity` nothing has begun, and no heartbeat is sent."""
        self.diagnosing.tick()
        if activity is not None:
            self._send(activity)

    def close(self) -> None:
        try:
            if self.ended_on or getattr(self._recorder.last, "error", None):
                self._trace(dict(enumerate(self._last_steps.take())))
            if self.recorded:
                self.diagnosing.close(summarised=self._identity.first and not self._settings.quiet)
                self._send(None)
        finally:
            if self._vitals is not None:
                self._vitals.close()
            self.destinations.close()
        if self.folder is not None:
            self.folder.close(self.dropped)
        speaks = self._identity.first or server_master() is not None  # Its master may know nothing of us.
        if self.recorded and speaks and not self._settings.quiet:
            lines = self._tally.lines(self._outcome())
            with suppress(OSError, ValueError, AttributeError):  # The program may have closed stderr.
                sys.stderr.write("\n".join(lines) + "\n")

    def _outcome(self) -> Outcome:
        reached, unreached = self.destinations.deliveries()
        writer = self.folder.writer if self.folder is not None and self.folder.written else None
        return Outcome(
            error=self.ended_on,
            reached=reached,
            unreached=unreached,
            dropped=self.dropped(),
            incidents=self.incidents.lines(),
            folder=writer.location if writer else None,
            left_in=writer.left_in if writer else None,
            components=self._recorder.components.final_stats(),
            findings=self.diagnosing.findings,
            withdrawn=self.diagnosing.withdrawn,
            ranks=self._identity.world_size,
            cost=self._vitals.cost() if self._vitals else 0.0,
        )

    def _process_mode(self, mode: str, batch: Sequence[Step | bytes], notes: list[Note]) -> list[Step]:
        """Count and trace one mode's steps, add to `notes`, and return those that get points or files.

        An ordinary step comes as a row of bytes. A notable one has more than a row can hold.
        """
        notable = [step for step in batch if not isinstance(step, bytes)]
        for step in notable:
            if step.has_values:
                settle(step, self.catalog)
                for kind, data in step.notes:
                    notes.append(Note(kind, mode, step.number, step.end + self._epoch, data))
        afterthoughts = [step for step in notable if not step.counts]
        steps = [each for each in batch if not isinstance(each, Afterthought)] if afterthoughts else batch
        rows = [each if isinstance(each, bytes) else pack(each) for each in steps] if notable else steps
        block = tabulate(mode, cast(Sequence[bytes], rows), notable, self._epoch)
        if self._sandbox is not None:
            self._sandbox.take_steps(block)

        steps = self.diagnosing.examine(block, steps, notable, notes)

        traced = self._pick_traced(mode, block, notable)
        examples = self._trace({row: _as_step(steps[row], mode) for row in np.flatnonzero(traced).tolist()})
        self._last_steps.keep(mode, steps, traced)
        self._count(mode, block, examples)

        measured = np.flatnonzero(self._picker(mode).measured(block, traced)).tolist()
        numbers = set(block.steps[measured].tolist()) | telling_steps(block)
        plain = [_as_step(steps[row], mode) for row in measured if isinstance(steps[row], bytes)]
        others = [step for step in notable if step.counts] + _merged(afterthoughts)
        return plain + [s for s in others if s.number in numbers or s.due or s.readings or s.error]

    def _pick_traced(self, mode: str, block: StepBlock, notable: Sequence[Step]) -> Mask:
        """What the budget picks, and beyond it the steps that have a live span, an event or a profile."""
        picker = self._picker(mode)
        picker.observe(block)
        traced = follow_components(picker.traced(block), block, notable)
        if certain := [step.number for step in notable if step.live or step.events]:
            traced |= np.isin(block.steps, certain)
        if (profiled := self._recorder.profiled) is not None and profiled.mode == mode:
            traced |= (profiled.steps.start <= block.steps) & (block.steps < profiled.steps.stop)
        return traced

    def _picker(self, mode: str) -> Picker:
        return self._pickers.get(mode) or self._pickers.setdefault(
            mode, Picker(self.budget, self._settings.trace_interval, self._recorder.lane(mode))
        )

    def _count(self, mode: str, block: StepBlock, examples: Examples) -> None:
        self._tally.add_block(mode, block)
        for meter in self.destinations.meters:
            measuring.measure_block(meter, mode, block, examples)
        if self.folder is not None:
            self.folder.append(block)

    def _trace(self, steps: dict[int, Step]) -> Examples:
        """Takes steps, and returns the spans of those that were sampled, by row."""
        if not steps:
            return {}
        if (profiled := self._recorder.profiled) is not None:
            for step in steps.values():
                step.profile = (
                    profiled.file if profiled.mode == step.mode and step.number in profiled.steps else None
                )
        pace, started = self.budget.traces, time.thread_time_ns()
        pace.count(len(steps))
        spans = self.destinations.trace(list(steps.values()), pace.charge)
        pace.charge(time.thread_time_ns() - started)
        return {
            row: Example(span, step.end + self._epoch)
            for (row, step), span in zip(steps.items(), spans, strict=False)
            if span.trace_flags.sampled and self._exemplars
        }

    def _detail(self, step: Step) -> None:
        """One step's points and files."""
        summarised = bool(step.due or step.readings)
        pace, started = self.budget.summaries if summarised else self.budget.points, time.thread_time_ns()
        pace.count(1)
        due = list(measuring.due_readings(step, self.catalog))
        self._tally.inspect(step)
        for meter in self.destinations.meters:
            measuring.measure_scalars(meter, step)
            measuring.measure_tensors(meter, step.mode, due)
            meter.stamp(step.end + self._epoch)
        if summarised:
            if self._sandbox is not None:
                self._sandbox.take_tensors(step, due)
            if self.folder is not None:
                self.folder.file(step, step.end + self._epoch, due, pace.charge)
            step.readings = {}  # The latest step is kept around, and its raw tensors must not be.
        pace.charge(time.thread_time_ns() - started)

    def _pace_summaries(self, lane: Lane) -> None:
        pace, step_time = self.budget.summaries, self._pickers[lane.mode].step_time
        if lane.paced and step_time and not pace.free:
            # However dear a summary is, a fault is seen by the time that the run is twice as old.
            interval = pace.interval(step_time, at_most=lane.upcoming - lane.first)
            if interval != lane.interval:
                lane.set_interval(interval)

    def _send(self, activity: Activity | None) -> None:
        """With no `activity`, for the last time."""
        vitals = self._vitals

        def measure(meters: list[Meter]) -> None:
            if meters and vitals is not None:
                accelerators = [each for read in self._recorder.accelerators for each in read()]
                vitals.measure(meters, activity, accelerators, self.dropped())

        if vitals is not None:
            vitals.count_pauses(self.destinations.meters)
        self.destinations.send(measure, everything=activity is None)


def _as_step(step: Step | bytes, mode: str) -> Step:
    return unpack(step, mode) if isinstance(step, bytes) else step


def _merged(afterthoughts: Sequence[Step]) -> list[Step]:
    """One for each step, however many values were saved after it."""
    by_step: dict[int, Step] = {}
    for each in afterthoughts:
        if (first := by_step.setdefault(each.number, each)) is not each:
            first.take_values(each)
            first.scalars = first.saved
    return list(by_step.values())
