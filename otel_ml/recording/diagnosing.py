"""Diagnosis while the program runs: the rules read each batch, and what they find is made known once."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from otel_ml._faults import contain, logger, printable, warn_once
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.causes import arrange, identity, is_common_to_ranks, title
from otel_ml.diagnosis.examiner import Examiner
from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.rulebook import Rulebook
from otel_ml.diagnosis.snapshot import Snapshot
from otel_ml.recording.measuring import due_readings
from otel_ml.store.notes import FINDING, LOAD, RULES, Note
from otel_ml.store.table import StepBlock
from otel_ml.telemetry import instruments, names
from otel_ml.telemetry.rows import unpack
from otel_ml.telemetry.stamps import now
from otel_ml.telemetry.step import TRAIN, Afterthought, Step

if TYPE_CHECKING:
    from otel_ml.recording.pipeline import Pipeline
    from otel_ml.recording.recorder import Recorder

_COMPONENTS_INTERVAL = 60 * 10**9  # Between looks at their statistics.


class Diagnosing:
    """Under the recorder's lock. A batch is `examine` for each mode, then `conclude`."""

    def __init__(self, recorder: Recorder, pipeline: Pipeline, worker: str) -> None:
        self._recorder, self._pipeline = recorder, pipeline
        self._rulebook = rulebook = recorder.options.rulebook or Rulebook()
        self._examiner = Examiner(rulebook, worker, recorder.ranks)
        self._heard = 0  # How many of the batch's notes the rules have.
        self._notes = [Note(RULES, None, None, time.time_ns(), rulebook.choices)] if rulebook.choices else []
        self._known: set[tuple[str, str]] = set()
        self._own_share = 1.0
        self._components_seen = now()
        self._spent, self._summarised = 0, False
        self.findings: list[Finding] = []  # As they stand, causes first.

    @property
    def errors(self) -> Mapping[str, BaseException]:
        """What each rule that is now off has raised."""
        return self._examiner.errors

    @property
    def withdrawn(self) -> list[str]:
        """The rules that made a finding known, and have taken it back."""
        standing = {finding.rule for finding in self._examiner.findings()}
        return sorted({rule for rule, _ in self._known} - standing)

    def examine(
        self, block: StepBlock, steps: Sequence[Step | bytes], notable: list[Step], notes: list[Note]
    ) -> Sequence[Step | bytes]:
        """Returns `steps`, with an event on each that has a finding. Those are then among the `notable`."""
        started, mode, examiner = time.thread_time_ns(), block.mode.name.lower(), self._examiner
        try:
            if mode == TRAIN and len(block.steps):
                self._note_load(block, notes)
            self._hear(notes)
            for step in notable:
                if step.readings:
                    self._add_tensors(step)
            examiner.take(block)
            for finding in self._news():
                rows = np.flatnonzero(block.steps == finding.step).tolist() if finding.mode == mode else []
                marked = steps[rows[0]] if rows else None
                if isinstance(marked, bytes):
                    notable.append(marked := unpack(marked, mode))
                    steps = [*steps[: rows[0]], marked, *steps[rows[0] + 1 :]]
                self._announce(finding, marked)
        except Exception as error:
            contain(error, "diagnosing")
        self._spent += time.thread_time_ns() - started
        return steps

    def conclude(self, notes: list[Note]) -> None:
        """Adds our own to the batch's notes."""
        started, budget = time.thread_time_ns(), self._pipeline.budget
        try:
            self._hear(notes)
            self._examiner.flush()
            if now() - self._components_seen >= _COMPONENTS_INTERVAL:
                self._look_at_components()
            for finding in self._news():
                self._announce(finding, None)
        except Exception as error:
            contain(error, "diagnosing")
        notes += self._notes
        pace = budget.summaries if self._summarised else budget.points
        pace.charge(self._spent + time.thread_time_ns() - started)
        self._notes, self._heard, self._spent, self._summarised = [], 0, 0, False

    def tick(self) -> None:
        """Whether or not a step has ended."""
        if now() - self._components_seen >= _COMPONENTS_INTERVAL:
            self._conclude_alone()

    def close(self, *, summarised: bool) -> None:
        """What a summary is about to say is not logged as well."""
        try:
            self._look_at_components()
            self._examiner.finish()
            for finding in self._news():
                self._announce(finding, None, logged=not summarised)
            self._conclude_alone()
        except Exception as error:
            contain(error, "diagnosing")
        self._recorder.halt.due = None

    def _conclude_alone(self) -> None:
        notes: list[Note] = []
        self.conclude(notes)
        if notes and self._pipeline.folder is not None:
            self._pipeline.folder.append_notes(notes)

    def _hear(self, notes: list[Note]) -> None:
        for note in notes[self._heard :]:
            self._examiner.add(note)
        self._heard = len(notes)

    def _note_load(self, block: StepBlock, notes: list[Note]) -> None:
        """So that steps which other programs slowed are not held against this one, now or afterwards."""
        share = round(self._pipeline.budget.own_share(), 1)
        if share != self._own_share:
            self._own_share = share
            notes.append(Note(LOAD, TRAIN, int(block.steps[0]), int(block.starts[0]), {"own_share": share}))

    def _add_tensors(self, step: Step) -> None:
        """Those that the run folder gets."""
        due = due_readings(step, self._pipeline.catalog)
        if found := {
            each.name: each.summary for each, use in due if each.summary is not None and use.measured
        }:
            self._examiner.add(Snapshot.of(step.mode, step.number, found))
            self._summarised = True

    def _look_at_components(self) -> None:
        self._components_seen = now()
        if self._recorder.components.in_use:
            self._examiner.take_components(self._recorder.components.stats())

    def _news(self) -> list[Finding]:
        examiner = self._examiner
        for key, error in examiner.failed.items():
            if isinstance(examiner.rules.get(key), BuiltIn):
                contain(RuntimeError(error), f"running the rule {key}")
            else:
                warn_once(("rule", key), f"the rule {key} raised {error}, and is off; the others go on")
        found = list(examiner.findings())
        self.findings = arrange(found) if found else []
        for finding in found:
            if finding.rule in self._rulebook.stop_on:
                self._recorder.halt.request(finding, list(self._recorder.lanes.values()))
        news = [finding for finding in self.findings if identity(finding) not in self._known]
        self._known.update(map(identity, news))
        return news

    def _announce(self, finding: Finding, step: Step | None, logged: bool = True) -> None:
        """Without a `step`, its span has left already, and another span joins its trace."""
        if logged and finding.rule != "hang":  # The watchdog has said that, with the stack.
            where = f" on {finding.worker}" if self._recorder.ranks > 1 else ""
            echo = self._recorder.options.origin.identity().rank > 0 and is_common_to_ranks(finding)
            said = f"{title(finding)}{where}: {finding.evidence} {finding.advice}"
            logger.log(logging.INFO if echo else logging.WARNING, "otel-ml: %s", printable(said.rstrip()))
        self._notes.append(Note(FINDING, finding.mode, finding.step, time.time_ns(), finding.as_json()))
        destinations = self._pipeline.destinations
        for meter in destinations.meters:
            meter.record(instruments.FINDINGS, (finding.mode, finding.rule), np.array([1]))
        attributes = {
            names.RULE: finding.rule,
            names.FINDING_SUBJECT: finding.subject,
            names.FINDING_EVIDENCE: finding.evidence,
            names.FINDING_ADVICE: finding.advice,
        }
        if step is not None:
            step.event(names.FINDING, attributes)
            return
        remark = Afterthought(now(), None)
        remark.mode, remark.number = finding.mode, finding.step
        remark.event(names.FINDING, attributes)
        destinations.trace([remark], self._pipeline.budget.traces.charge)
