"""Give one worker's data to the rules, in an order that does not depend on how it was batched."""

from __future__ import annotations

import heapq
import itertools
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.context import Context
from otel_ml.diagnosis.custom import Custom
from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.rulebook import Kind, Rulebook
from otel_ml.diagnosis.snapshot import Snapshot
from otel_ml.diagnosis.sweeps import Sweeps
from otel_ml.store.components import ComponentStats
from otel_ml.store.notes import IMPORTANCE, LOAD, ORIGIN, RECOMPILE, TRAINING, UNITS, UPDATES, Note
from otel_ml.store.table import StepBlock

_BEFORE, _AFTER, _LAST = 0, 1, 2  # Where an item stands among those of its step. The step's row is at 0.5.
_NOTE_PLACES = {
    TRAINING: _BEFORE,
    LOAD: _BEFORE,
    **dict.fromkeys((ORIGIN, UNITS, UPDATES, IMPORTANCE, RECOMPILE), _AFTER),
}
_FIRST_REVIEW, _MOST_BETWEEN_REVIEWS = 10, 2000
_LONGEST_UNREVIEWED = 60 * 10**9  # Of steps' own time, which is the same afterwards.
_HOOKS = ("on_steps", "on_tensors", "on_note", "on_components", "review")
_ERRORS = Exception, SystemExit  # A rule does not end the job: `stop_on` does.

Item = Snapshot | Note
Running = BuiltIn | Custom


def step_of(item: Item) -> int | None:
    """The train step that it waits for. Other items are passed on as they come."""
    ordered = item.mode == TRAIN and (isinstance(item, Snapshot) or item.kind in _NOTE_PLACES)
    return item.step if ordered else None


class Examiner:
    """`add` a batch's snapshots and notes, then give its blocks to `take`, then `flush`."""

    def __init__(self, rulebook: Rulebook, worker: str, ranks: int = 1, *, compared: bool = False) -> None:
        self._rulebook = rulebook
        self.context = Context(worker, ranks, compared)
        self.rules: dict[str, Running] = {}
        self.errors: dict[str, BaseException] = {}  # Of the rules that raised, which are then off.
        self._retired: dict[str, Finding] = {}  # Each rule's first finding on an earlier model.
        self._had_data: set[str] = set()
        self._waiting: list[tuple[int, int, int, Item]] = []
        self._arrival = itertools.count()
        self._sweeps = Sweeps()
        self._listeners: dict[str, list[Running]] = {}
        self._count, self._next_review, self._unreviewed = 0, _FIRST_REVIEW, 0
        self._start(rulebook.rules)

    def add(self, item: Item) -> None:
        if (step := step_of(item)) is None:
            self._pass_on(item)
        else:
            place = _LAST if isinstance(item, Snapshot) else _NOTE_PLACES[item.kind]
            heapq.heappush(self._waiting, (step, place, next(self._arrival), item))

    def take(self, block: StepBlock) -> None:
        with np.errstate(all="ignore"):
            if block.mode is not ModeKeys.TRAIN or not len(block.steps):
                self._pass_on_steps(block)
            elif np.any(block.steps[1:] < block.steps[:-1]):  # Several threads train.
                self._take_in_pieces(_cut(block, None, None, np.argsort(block.steps, kind="stable")))
            else:
                self._take_in_pieces(block)

    def _take_in_pieces(self, block: StepBlock) -> None:
        """Each ends where a review is due, an item waits, or a search for the learning rate is over."""
        steps, row, start = block.steps, 0, None
        after_sweeps = self._sweeps.ends(block)
        while row < len(steps):
            self._release(int(steps[row]), _BEFORE)
            if after_sweeps and after_sweeps[0] <= steps[row]:
                del after_sweeps[0]
                if self._count:  # Otherwise a new optimizer has just seen to it.
                    self._restart(resumed=False)
            spent = self._unreviewed + np.cumsum(block.durations[row : row + self._next_review - self._count])
            end = row + min(len(spent), int(spent.searchsorted(_LONGEST_UNREVIEWED)) + 1)
            if self._waiting:
                step, place, *_ = self._waiting[0]
                end = min(end, max(int(steps.searchsorted(step + (place != _BEFORE))), row + 1))
            if after_sweeps:
                end = min(end, max(int(steps.searchsorted(after_sweeps[0])), row + 1))
            stop = int(steps[end]) if end < len(steps) else None
            whole = start is None and stop is None
            self._pass_on_steps(block if whole else _cut(block, start, stop, slice(row, end)))
            self._count, self._unreviewed = self._count + end - row, int(spent[end - row - 1])
            self._release(int(steps[end - 1]), _LAST)
            if self._count >= self._next_review or self._unreviewed >= _LONGEST_UNREVIEWED:
                self._next_review = self._count + min(max(self._count, 1), _MOST_BETWEEN_REVIEWS)
                self._review(self._listeners["review"], final=False)
            row, start = end, stop

    def take_components(self, rows: Sequence[ComponentStats]) -> None:
        self._call("on_components", rows)

    def flush(self) -> None:
        """Pass on what waits for a step that has not come."""
        while self._waiting:
            self._pass_on(heapq.heappop(self._waiting)[-1])

    def finish(self) -> None:
        self.flush()
        with np.errstate(all="ignore"):
            self._review(self._listeners["review"], final=True)

    def findings(self) -> Iterator[Finding]:
        yield from self._retired.values()
        for rule in self.rules.values():
            if isinstance(rule, Custom):
                yield from rule.findings()
            elif rule.finding is not None:
                yield rule.finding

    def with_data(self) -> set[str]:
        return self._had_data | {key for key, rule in self.rules.items() if rule.has_data}

    @property
    def failed(self) -> dict[str, str]:
        return {key: _describe(error) for key, error in self.errors.items()}

    def _start(self, kinds: Sequence[Kind]) -> None:
        for kind in kinds:
            try:
                rule = kind()
                vars(rule).update(self._rulebook.thresholds.get(kind.id, {}))
            except _ERRORS as error:
                self.errors[kind.id] = error
                continue
            if isinstance(rule, BuiltIn):
                rule.context, self.rules[kind.id] = self.context, rule
            else:
                self.rules[kind.id] = Custom(rule, self.context.worker)
        self._listen()

    def _listen(self) -> None:
        working = [rule for key, rule in self.rules.items() if key not in self.errors]
        self._listeners = {hook: [rule for rule in working if _has(rule, hook)] for hook in _HOOKS}

    def _restart(self, resumed: bool) -> None:
        """The program trains another model, which is not to be judged against the last."""
        ending = [rule for rule in self.rules.values() if isinstance(rule, BuiltIn) and rule.restarts]
        self._review([rule for rule in ending if rule.id not in self.errors], final=True)
        self._had_data = self.with_data()
        for rule in ending:
            if rule.finding is not None and not self.context.swept_the_rate:
                self._retired.setdefault(rule.id, rule.finding)
        self.context.begin(resumed)
        self._count, self._next_review = 0, _FIRST_REVIEW
        self._start([type(rule) for rule in ending])

    def _release(self, step: int, place: int) -> None:
        while self._waiting and self._waiting[0][:2] <= (step, place):
            self._pass_on(heapq.heappop(self._waiting)[-1])

    def _pass_on(self, item: Item) -> None:
        with np.errstate(all="ignore"):
            if isinstance(item, Snapshot):
                self.context.add_tensors(item)
                self._call("on_tensors", item)
                return
            if item.kind == TRAINING and item.data.get("shared"):
                self.context.adversarial = True
            elif item.kind == TRAINING and self._count:
                self._restart(bool(item.data.get("resumed")))
            elif item.kind == LOAD and isinstance(share := item.data.get("own_share"), float):
                self.context.own_share = share
            self._call("on_note", item)

    def _pass_on_steps(self, block: StepBlock) -> None:
        self.context.add(block)
        self._call("on_steps", block)

    def _review(self, rules: Sequence[Running], final: bool) -> None:
        self._unreviewed = 0
        self.context.close_stretches()
        self._call("review", final, rules)

    def _call(self, hook: str, argument: object, rules: Sequence[Running] | None = None) -> None:
        for rule in self._listeners[hook] if rules is None else rules:
            try:
                getattr(rule, hook)(argument)
            except _ERRORS as error:
                self.errors[rule.id] = error
                self._listen()


def _has(rule: Running, hook: str) -> bool:
    """Most rules leave most hooks empty, and need not be called."""
    return getattr(type(rule), hook, None) not in (None, getattr(BuiltIn, hook))


def _describe(error: BaseException) -> str:
    """The place is the line of the rule's own file, not of what that called."""
    here = os.path.dirname(__file__)
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if os.path.dirname(each.filename) != here
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:500]}{where}"


def _cut(block: StepBlock, start: int | None, stop: int | None, rows: Any) -> StepBlock:
    """Those rows, and the scalars of steps from `start` up to `stop`."""
    scalars = {}
    for name, (steps, values) in block.scalars.items():
        kept = (steps >= (-1 if start is None else start)) & (steps < (2**62 if stop is None else stop))
        if kept.any():
            scalars[name] = steps[kept], values[kept]
    columns = block.steps, block.global_steps, block.starts, block.durations
    steps, global_steps, starts, durations = (column[rows] for column in columns)
    phases = {name: spent[rows] for name, spent in block.phases.items()}
    return StepBlock(block.mode, steps, global_steps, starts, durations, block.flags[rows], phases, scalars)
