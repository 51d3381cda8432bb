"""Run the rules on a stored run, and those that compare ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.causes import arrange
from otel_ml.diagnosis.examiner import Examiner
from otel_ml.diagnosis.finding import Diagnosis, Finding
from otel_ml.diagnosis.foreign import ForeignFeed
from otel_ml.diagnosis.rulebook import Kind, rulebook
from otel_ml.diagnosis.stored import StoredFeed, noted_finding
from otel_ml.settings import Settings
from otel_ml.store import components, layout
from otel_ml.store.errors import RunError
from otel_ml.store.incidents import describe_failure
from otel_ml.store.notes import FAILURE, FINDING, RULES, Note
from otel_ml.store.run import Run
from otel_ml.store.streams import Streams
from otel_ml.store.table import StepBlock

Progress = Callable[[float], None]

_MISHAPS = ("exception", "memory")  # A signal or Ctrl-C is how many a sound run ends.


def check(run: Run, *, settings: Settings | None = None, progress: Progress | None = None) -> Diagnosis:
    """`progress` is told the share that is done. Without `settings`, the thresholds are the run's own."""
    checker = Checker(run, settings or Settings())
    checker.advance(progress)
    checker.finish()
    return checker.diagnosis()


class Checker:
    """A live run can be advanced through again and again, and only what is new is read."""

    def __init__(self, run: Run, settings: Settings) -> None:
        self._run, self._rulebook = run, rulebook(settings, _recorded_choices(run))
        self._examiners: dict[str, Examiner] = {}
        self._feeds: dict[str, StoredFeed | ForeignFeed] = {}
        self._failure: Note | None = None
        self._noted: dict[tuple[str, str, str], Finding] = {}  # By the job's own custom rules.
        self.items = 0  # Read so far. While it rises, the run is alive.
        self._read, self._total = 0, 1
        self._progress: Progress | None = None

    def advance(self, progress: Progress | None = None) -> None:
        run, streams = self._run, self._run._stored.streams
        self._progress = progress
        streams.refresh(force=True)
        # The index of a long run of ours is large, and tells nothing that its streams do not.
        ours = any(_has_streams(streams, worker) for worker in streams.workers)
        workers = streams.workers if ours else run.workers()
        ranks = max(run.num_workers, sum(layout.host_of(worker) is None for worker in workers))
        for worker in workers:
            if worker not in self._examiners:
                self._examiners[worker] = Examiner(self._rulebook, worker, ranks, compared=ranks > 1)
            if not isinstance(self._feeds.get(worker), StoredFeed if ours else ForeignFeed):
                feed = (
                    StoredFeed(streams, worker, self._count)
                    if ours
                    else ForeignFeed(run, worker, self._count)
                )
                self._feeds[worker] = feed
        self._total = max(sum(feed.size() for feed in self._feeds.values()), 1)
        for worker, examiner in self._examiners.items():
            for item in self._feeds[worker].read():
                self.items += 1
                if isinstance(item, StepBlock):
                    examiner.take(item)
                    continue
                examiner.add(item)
                if isinstance(item, Note):
                    self._hear(item, worker)
        if self._examiners and (rows := components.read(run)):
            next(iter(self._examiners.values())).take_components(rows)

    def _hear(self, note: Note, worker: str) -> None:
        if note.kind == FAILURE and note.data.get("cause") in _MISHAPS:
            self._failure = min(self._failure or note, note, key=lambda each: each.time)
        finding = noted_finding(note, worker) if note.kind == FINDING else None
        if finding is not None and self._rulebook.is_absent(finding.rule):
            self._noted.setdefault((finding.rule, finding.subject, worker), finding)

    def finish(self) -> None:
        """Nothing more will be read."""
        for worker, examiner in self._examiners.items():
            if isinstance(feed := self._feeds[worker], StoredFeed):
                for block in feed.undecided():
                    examiner.take(block)
            examiner.finish()

    def diagnosis(self) -> Diagnosis:
        examiners = self._examiners.values()
        findings = [finding for examiner in examiners for finding in examiner.findings()]
        with_data = {key for examiner in examiners for key in examiner.with_data()}
        failed = {key: error for examiner in reversed(examiners) for key, error in examiner.failed.items()}
        across = self._compare_ranks(with_data, failed)
        replaced = {finding.rule for finding in across}
        findings = [finding for finding in findings if finding.rule not in replaced] + across
        rules = [rule for rule in self._rulebook.rules if rule.id not in failed]
        return Diagnosis(
            findings=tuple(arrange([*findings, *self._noted.values()])),
            checked=tuple(rule.id for rule in rules if rule.id in with_data),
            lacking={rule.id: _needs(rule) for rule in rules if rule.id not in with_data},
            failed=failed,
            ended_on=self._failure and describe_failure(self._failure),
        )

    def _compare_ranks(self, with_data: set[str], failed: dict[str, str]) -> list[Finding]:
        ranks = {worker: each for worker, each in self._examiners.items() if layout.host_of(worker) is None}
        if not ranks or max(len(ranks), self._run.num_workers) < 2:
            return []
        for rank in range(min(self._run.num_workers, 4096)) if self._run._stored.streams.workers else ():
            if (worker := f"worker_{rank}") not in ranks:  # It never got as far as a step.
                ranks[worker] = Examiner(self._rulebook, worker)
        judge = Examiner(self._rulebook, next(iter(ranks)))
        for key, rule in judge.rules.items():
            if isinstance(rule, BuiltIn) and key not in failed:
                try:
                    with np.errstate(all="ignore"):
                        rule.compare({worker: each.rules[key] for worker, each in ranks.items()}, self._run)
                except (RunError, OSError):
                    raise
                except Exception as error:
                    judge.errors[key] = error
                if rule.has_data:
                    with_data.add(key)
        failed.update(judge.failed)
        return [each for each in judge.findings() if isinstance(judge.rules[each.rule], BuiltIn)]

    def _count(self, amount: int) -> None:
        self._read += amount
        if self._progress is not None:
            self._progress(min(self._read / self._total, 1.0))


def _has_streams(streams: Streams, worker: str) -> bool:
    written = any(streams.segments(worker, stream) for stream in ("steps", "notes"))
    return written or any(streams.undecided(worker))


def _needs(rule: Kind) -> str:
    return rule.needs if issubclass(rule, BuiltIn) else "any step"


def _recorded_choices(run: Run) -> Mapping[str, Any]:
    """They are among a worker's first notes."""
    for worker in run._stored.streams.refresh().workers[:1]:
        for note in islice(run.notes(None, worker), 64):
            if note.kind == RULES:
                return note.data
    return {}
