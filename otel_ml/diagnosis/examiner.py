"""Give one worker's data to the rules, in an order that does not depend on how it was batched."""

from __future__ import annotations

import heapq
import itertools
import os
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.context import Context
from otel_ml.diagnosis.finding import Finding
from otel_ml.diagnosis.rule import MAX_FINDINGS, TRAIN, BuiltIn, Rule
from otel_ml.diagnosis.rulebook import Rulebook
from otel_ml.diagnosis.snapshot import Snapshot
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
_HOOKS = ("on_scalar", "on_steps", "on_tensors", "on_note", "review")
_ERRORS = Exception, SystemExit  # A rule does not end the job: `stop_on` does.

Item = Snapshot | Note


def step_of(item: Item) -> int | None:
    """The train step that it waits for. Other items are passed on as they come."""
    ordered = item.mode == TRAIN and (isinstance(item, Snapshot) or item.kind in _NOTE_PLACES)
    return item.step if ordered else None


class Examiner:
    """`add` a batch's snapshots and notes, then give its blocks to `take`, then `flush`."""

    def __init__(self, rulebook: Rulebook, worker: str, ranks: int = 1, *, compared: bool = False) -> None:
        self._rulebook = rulebook
        self.context = Context(worker, ranks, compared)
        self.rules: dict[str, Rule] = {}
        self.failed: dict[str, str] = {}
        self._retired: dict[str, list[Finding]] = {}
        self._had_data: set[str] = set()
        self._waiting: list[tuple[int, int, int, Item]] = []
        self._arrival = itertools.count()
        self._listeners: dict[str, list[Rule]] = {}
        self._count, self._next_review, self._unreviewed = 0, _FIRST_REVIEW, 0
        self._start(list(rulebook.rules))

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
        """Each ends where a review is due, or an item that waits."""
        steps, row, start = block.steps, 0, None
        while row < len(steps):
            self._release(int(steps[row]), _BEFORE)
            spent = self._unreviewed + np.cumsum(block.durations[row : row + self._next_review - self._count])
            end = row + min(len(spent), int(spent.searchsorted(_LONGEST_UNREVIEWED)) + 1)
            if self._waiting:
                step, place, *_ = self._waiting[0]
                end = min(end, max(int(steps.searchsorted(step + (place != _BEFORE))), row + 1))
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
        self._call("on_components", rows, rules=[r for r in self.rules.values() if isinstance(r, BuiltIn)])

    def flush(self) -> None:
        """Pass on what waits for a step that has not come."""
        while self._waiting:
            self._pass_on(heapq.heappop(self._waiting)[-1])

    def finish(self) -> None:
        self.flush()
        with np.errstate(all="ignore"):
            self._review(list(self._listeners["review"]), final=True)

    def findings(self) -> Iterator[Finding]:
        for retired in self._retired.values():
            yield from retired
        for rule in self.rules.values():
            if rule._findings:
                yield from rule._findings.values()

    def with_data(self) -> set[str]:
        return self._had_data | {key for key, rule in self.rules.items() if rule.has_data or not rule.needs}

    def make(self, kind: type[Rule]) -> Rule | None:
        try:
            rule = kind()
            vars(rule).update(self._rulebook.thresholds.get(kind.id, {}), context=self.context)
        except _ERRORS as error:
            self.fail(kind.id, error)
            return None
        return rule

    def fail(self, key: str, error: BaseException) -> None:
        """The place is the line of the rule's own file, not of what that called."""
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        where = f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno})" if own else ""
        self.failed[key] = f"{type(error).__name__}: {str(error)[:500]}{where}"

    def _start(self, kinds: list[type[Rule]]) -> None:
        self.rules.update({kind.id: rule for kind in kinds if (rule := self.make(kind)) is not None})
        self._listen()

    def _listen(self) -> None:
        working = [rule for key, rule in self.rules.items() if key not in self.failed]
        self._listeners = {
            hook: [rule for rule in working if getattr(type(rule), hook) is not getattr(Rule, hook)]
            for hook in _HOOKS
        }

    def _restart(self, resumed: bool) -> None:
        """The program trains another model, which is not to be judged against the last."""
        ending = [rule for rule in self.rules.values() if isinstance(rule, BuiltIn) and rule.restarts]
        self._review([rule for rule in ending if rule.id not in self.failed], final=True)
        self._had_data = self.with_data()
        for rule in ending:
            kept = self._retired.setdefault(rule.id, [])
            kept += list(rule._findings.values())[: MAX_FINDINGS - len(kept)]
        self.context.begin(resumed)
        self._count, self._next_review = 0, _FIRST_REVIEW
        self._start([type(rule) for rule in ending])

    def _release(self, step: int, place: int) -> None:
        while self._waiting and self._waiting[0][:2] <= (step, place):
            self._pass_on(heapq.heappop(self._waiting)[-1])

    def _pass_on(self, item: Item) -> None:
        with np.errstate(all="ignore"):
            if isinstance(item, Snapshot):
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
        if block.mode is ModeKeys.TRAIN:
            self.context.add(block)
        self._call("on_steps", block)
        if self._listeners["on_scalar"]:
            mode = block.mode.name.lower()
            points = [
                (step, name, value)
                for name, (steps, values) in block.scalars.items()
                for step, value in zip(steps.tolist(), values.tolist(), strict=True)
            ]
            for step, name, value in sorted(points, key=lambda point: point[:2]):
                self._call("on_scalar", name, value, step, mode)

    def _review(self, rules: list[Rule], final: bool) -> None:
        self._unreviewed = 0
        self.context.close_stretches()
        self._call("review", final, rules=rules)

    def _call(self, hook: str, *arguments: Any, rules: list[Rule] | None = None) -> None:
        for rule in self._listeners[hook] if rules is None else rules:
            try:
                getattr(rule, hook)(*(arguments if isinstance(rule, BuiltIn) else map(_read_only, arguments)))
            except _ERRORS as error:
                self.fail(rule.id, error)
                self._listen()


def _read_only(given: object) -> object:
    """For a user's rule. The same arrays go on to the other rules, and to the run folder."""
    if isinstance(given, Snapshot):
        return Snapshot(given.mode, given.step, given.layout.names, _locked(given.table))
    if not isinstance(given, StepBlock):
        return given
    columns = given.steps, given.global_steps, given.starts, given.durations
    steps, global_steps, starts, durations = map(_locked, columns)
    phases = {name: _locked(spent) for name, spent in given.phases.items()}
    scalars = {name: (_locked(at), _locked(values)) for name, (at, values) in given.scalars.items()}
    return StepBlock(
        given.mode, steps, global_steps, starts, durations, _locked(given.flags), phases, scalars
    )


def _locked(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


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
