"""A validation loss that rises while the training loss falls."""

from __future__ import annotations

import math
import re
from collections import deque
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from otel_ml._text import counted, number, percent
from otel_ml.collections import ModeKeys
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import BATCH_SIZE, LOSS
from otel_ml.diagnosis.snapshot import Floats
from otel_ml.store.table import Ints, Series, StepBlock

_HELD_OUT = re.compile(r"(^|[^a-z])(val|valid|validation|eval|test|dev|holdout)([^a-z]|loss)", re.IGNORECASE)
_A_LOSS = re.compile(r"(loss|nll|nloglik|deviance|mse|mae)($|[_/](?!std))", re.IGNORECASE)
_MOST_CURVES, _MOST_WAITING, _TAIL = 8, 8192, 16


@dataclass
class _Spell:
    """Steps of one mode, with none of another between them."""

    offset: int  # The other modes' steps before it.
    begins: int  # As a global step.
    most: float = math.inf  # Of its steps, so many count.
    steps: int = 0
    last: int = 0
    total: float = 0.0
    count: float = 0.0


class _Point(NamedTuple):
    step: int
    held_out: float
    training: float


class _Curve:
    def __init__(self) -> None:
        self.latest: deque[_Point] = deque(maxlen=3)
        self.best: _Point | None = None  # By the middle of three, so that no lucky round sets it.
        self.lowest: _Point | None = None
        self.first: _Point | None = None
        self.rounds_above = 0


class Overfit(BuiltIn):
    id = "overfit"
    needs = "three validation losses, from a loss function or saved as val_loss"
    restarts = True

    rise = 0.15
    rounds = 3

    def __init__(self) -> None:
        self._curves: dict[str, _Curve] = {}
        self._spells = {mode: deque[_Spell](maxlen=_MOST_WAITING) for mode in (ModeKeys.TRAIN, ModeKeys.EVAL)}
        self._tail: Series = np.empty(0, np.int64), np.empty(0)
        self._lengths: deque[int] = deque(maxlen=2)  # In steps, of the latest whole rounds of evaluation.

    def on_steps(self, block: StepBlock) -> None:
        held_out = [name for name in block.scalars if _is_held_out(name)]
        if block.mode is ModeKeys.TRAIN:
            self._follow_scalars(block, held_out)
        name = LOSS if LOSS in block.scalars or block.mode is ModeKeys.TRAIN else next(iter(held_out), LOSS)
        if block.mode in self._spells and name in block.scalars and len(block.steps):
            self._add_spells(block, *block.scalars[name])
            self._pair(final=False)

    def review(self, final: bool) -> None:
        if final:
            self._pair(final=True)

    def _follow_scalars(self, block: StepBlock, held_out: list[str]) -> None:
        """Validation that is no step of its own, as in boosting, or under a name such as `val_loss`."""
        steps, losses = self._tail
        if LOSS in block.scalars:
            steps, losses = (
                np.concatenate(pair) for pair in zip(self._tail, block.scalars[LOSS], strict=True)
            )
            self._tail = steps[-_TAIL:], losses[-_TAIL:]
        for name in held_out:
            at, values = block.scalars[name]
            ends = steps.searchsorted(at, "right").tolist()
            for step, value, end in zip(at.tolist(), values.tolist(), ends, strict=True):
                if recent := losses[max(end - _TAIL, 0) : end].tolist():
                    self._see(name, _Point(step, value, sum(recent) / len(recent)))

    def _add_spells(self, block: StepBlock, steps: Ints, losses: Floats) -> None:
        spells = self._spells[block.mode]
        offsets = (block.global_steps - block.steps)[
            block.steps.searchsorted(steps).clip(0, len(block.steps) - 1)
        ]
        starts = [0, *(np.flatnonzero(offsets[1:] != offsets[:-1]) + 1).tolist()]
        # By samples, or a last batch of one would weigh as much as any other.
        sizes = np.interp(steps, *block.scalars[BATCH_SIZE]) if BATCH_SIZE in block.scalars else 1
        weights = np.fmax(np.ones(len(steps)), sizes)
        totals, counts = (np.add.reduceat(each, starts).tolist() for each in (losses * weights, weights))
        for start, end, total, count in zip(starts, [*starts[1:], len(steps)], totals, counts, strict=True):
            offset = int(offsets[start])
            if not spells or spells[-1].offset != offset:
                most = self._usual_length(spells) if block.mode is ModeKeys.EVAL else math.inf
                spells.append(_Spell(offset, int(steps[start]) + offset, most))
            spell = spells[-1]
            if (room := spell.most - spell.steps) < end - start:
                kept = slice(start, start + int(max(room, 0)))
                total, count = float(losses[kept] @ weights[kept]), float(weights[kept].sum())
            spell.total, spell.count = spell.total + total, spell.count + count
            spell.steps, spell.last = spell.steps + end - start, int(steps[end - 1])

    def _usual_length(self, rounds: deque[_Spell]) -> float:
        """What a round has beyond it is something else: the test set, or the best weights loaded again."""
        self._lengths.extend([rounds[-1].steps] if rounds else [])
        return self._lengths[0] if len(self._lengths) == 2 and len(set(self._lengths)) == 1 else math.inf

    def _pair(self, final: bool) -> None:
        """A round of evaluation goes with the training before it, once both are sure to be whole."""
        training, rounds = self._spells[ModeKeys.TRAIN], self._spells[ModeKeys.EVAL]
        while rounds and training and (final or (len(rounds) > 1 and training[-1].begins > rounds[0].begins)):
            held_out, before = rounds.popleft(), None
            while training and training[0].begins < held_out.begins:
                before = training.popleft()
            if before is not None:
                self._see(
                    "", _Point(before.last, held_out.total / held_out.count, before.total / before.count)
                )

    def _see(self, name: str, point: _Point) -> None:
        if not math.isfinite(point.held_out + point.training):
            return
        if name not in self._curves and len(self._curves) >= _MOST_CURVES:
            return
        curve = self._curves.get(name) or self._curves.setdefault(name, _Curve())
        curve.latest.append(point)
        curve.first = curve.first or point
        if curve.lowest is None or point.held_out < curve.lowest.held_out:
            curve.lowest = point
        middle = sorted(curve.latest, key=lambda each: each.held_out)[len(curve.latest) // 2]
        if curve.best is None or middle.held_out < curve.best.held_out:
            curve.best = middle
        self.has_data |= len(curve.latest) == 3
        late = self._was_past_its_best(curve, point)
        worse = late or self._is_worse(curve.best, point)
        curve.rounds_above = curve.rounds_above + 1 if worse else 0
        subject = name or LOSS
        ours = self.finding is None or self.finding.subject == subject
        if ours and curve.rounds_above >= self.rounds and (late or self._matters(curve.best, point)):
            self._say(subject, curve.lowest, point, curve.rounds_above)
        elif ours and point.held_out <= curve.best.held_out * (1 + self.rise / 2):
            self.withdraw()

    def _is_worse(self, best: _Point, now: _Point) -> bool:
        learning = now.training < 0.9 * best.training and now.training < 0.8 * now.held_out
        return (
            best.held_out > 0
            and now.held_out >= (1 + self.rise) * best.held_out
            and learning
            and not self.context.has_moving_target
        )

    def _matters(self, best: _Point, now: _Point) -> bool:
        """Near zero, a large ratio is a small matter. It has to undo some of what was gained."""
        rise, scale = now.held_out - best.held_out, abs(self.context.first_loss)
        gained = max(scale - best.held_out, scale / 2)
        return rise >= self.rise / 1.5 * gained or rise >= max(2 * best.held_out, self.rise / 10 * scale)

    def _was_past_its_best(self, curve: _Curve, now: _Point) -> bool:
        """Before the first evaluation: it is worse than an untrained model, and has only risen since."""
        first, scale = curve.first, self.context.first_loss
        return (
            first is not None
            and first is curve.lowest
            and now.held_out >= (1 + self.rise / 10) * first.held_out
            and 0 <= 10 * now.training < scale < first.held_out
            and not self.context.has_moving_target
        )

    def _say(self, subject: str, best: _Point, now: _Point, rounds: int) -> None:
        what = "The validation loss" if subject == LOSS else subject
        rise = f", {percent(now.held_out / best.held_out - 1)} higher" if best.held_out > 0 else ""
        evidence = (
            f"{what} was lowest at step {best.step:,}, at {number(best.held_out)}. "
            f"By step {now.step:,} it was "
            f"{number(now.held_out)}{rise}, and had been up for {counted(rounds, 'evaluation')}. "
            f"The training loss fell from {number(best.training)} to {number(now.training)} meanwhile."
        )
        advice = f"Keep the model from step {best.step:,}, by stopping early. Or regularise it, or add data."
        numbers = {"best": best.held_out, "last": now.held_out, "training": now.training}
        self.conclude(best.step, subject, evidence, advice, numbers)


@lru_cache(maxsize=1024)
def _is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(name) and _A_LOSS.search(name))
