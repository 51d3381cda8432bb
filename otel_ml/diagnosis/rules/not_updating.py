"""Parameters that get gradients and do not change, or a whole model that an optimizer gets none for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from otel_ml._text import number
from otel_ml.collections.save_config import EVIDENCE_INTERVAL
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import between, listed
from otel_ml.diagnosis.provenance import were_trained
from otel_ml.diagnosis.sampling import Streaks, median
from otel_ml.diagnosis.snapshot import Snapshot, is_gradient
from otel_ml.store.notes import UPDATES, Note
from otel_ml.store.table import StepBlock

_STATISTICS = slice(1, 6)  # From the minimum to the norm. Weights that move cannot keep them all.
_FAINT = 1e-5  # A gradient this far below the largest is rounding, as a bias's before a norm layer.
_LOST = 1e-7  # An update this far below its weight is lost in single precision.


class NotUpdating(BuiltIn):
    id = "not_updating"
    needs = "weights and their gradients at two steps or more"
    restarts = True

    steps = 50

    def __init__(self) -> None:
        self._last: Snapshot | None = None
        self._streaks = Streaks()
        self._since: dict[int, int] = {}  # For a step at which a streak began, the look before it.
        self._moved: set[str] = set()
        self._unowned: set[str] = set()
        self._fixed: set[str] = set()  # Those that are meant not to learn, though they were not frozen.
        self._left_out: Sequence[str] = ()  # Of the latest update.
        self._sizes: dict[str, float] = {}
        self._count = 0
        self._updated_at: int | None = None
        self._starved = Streaks()  # Of looks with no gradient at all,
        self._starved_weights: dict[str, bytes] = {}  # and these weights.
        self._has_skipped = False  # An update, as a loss scaler does.

    @property
    def _is_never_stepped(self) -> bool:
        return math.isnan(self.context.learning_rate)

    def on_steps(self, block: StepBlock) -> None:
        self._has_skipped = self._has_skipped or bool(block.flags.any())

    def on_note(self, note: Note) -> None:
        if note.kind == UPDATES:
            self._left_out = note.data.get("unowned", ())
            self._unowned.update(self._left_out)
            self._fixed.update(note.data.get("resting", ()))
            self._updated_at = note.step if "unchanged" in note.data else None

    def on_tensors(self, tensors: Snapshot) -> None:
        last = self._last
        if tensors.mode != TRAIN or tensors.broken.any():
            return
        self._follow_starvation(tensors)
        # Backward passes that no update follows look like micro-batches, and only the first keeps gradients.
        if last is not None and not len(tensors.layout.gradients) and self._is_never_stepped:
            tensors = tensors.with_gradients_of(last)
        if not ((layout := tensors.layout).weights >= 0).any():
            return
        self._last = tensors
        if last is None or last.step == tensors.step:
            return
        self.has_data = True
        earlier = layout.weights
        if last.layout is not layout:
            earlier = np.array([last.layout.rows.get(name, -1) for name in layout.parameters], np.intp)
        now, before = tensors.table[layout.weights, _STATISTICS], last.table[earlier, _STATISTICS]
        known = (layout.weights >= 0) & (earlier >= 0) & ~np.isnan(now).all(axis=1)
        same = ((now == before) | np.isnan(now)).all(axis=1)
        sizes, rate = tensors.gradient_sizes, self.context.learning_rate
        if len(self._moved) < len(layout.parameters):
            self._moved.update(layout.parameters[each] for each in np.flatnonzero(known & ~same))
        self._count, self._sizes = int(known.sum()), {}
        for each in np.flatnonzero(known & same & (sizes > _FAINT * sizes.max())).tolist():
            name, (*_, mean, deviation, _) = layout.parameters[each], now[each]
            if self._is_stale(layout.names[layout.gradients[each]], tensors, last):
                continue
            lost = 0 < rate * sizes[each] < _LOST * np.hypot(mean, deviation)
            if name in self._unowned or rate == 0 or not (lost or name in self._moved):
                self._sizes[name] = float(sizes[each])
        if self._left_out and self._has_update(tensors.step):
            # Of a tape's gradients, only those that are applied are summarised.
            summarised = set(layout.parameters)
            self._sizes |= {name: math.nan for name in self._left_out if name not in summarised}
        if self._moved and not self._unowned <= self._fixed and were_trained(tensors, among=self._unowned):
            self._fixed |= self._unowned  # A backbone under a new head, or a teacher.
        self._sizes = {name: size for name, size in self._sizes.items() if name not in self._fixed}
        self._streaks.update(tensors.step, self._sizes)
        starts = {self._streaks[name].first for name in self._sizes}
        self._since = {step: self._since.get(step, last.step) for step in starts}
        self.review(False)

    def _follow_starvation(self, tensors: Snapshot) -> None:
        is_excused = self._is_never_stepped or self._has_skipped or tensors.gradient_sizes.any()
        weights = {} if is_excused else _weights(tensors)
        if weights != self._starved_weights:
            self._starved, self._starved_weights = Streaks(), weights
        self._starved.update(tensors.step, weights)

    def _was_starved(self, final: bool) -> bool:
        """Only some tensors may have been chosen for recording, so the loss has to bear it out."""
        names, losses = self._starved.lasting(self.steps, final), self.context.losses.values
        third = max(len(losses) // 3, 1)
        if not names or self.context.learning_rate == 0:
            return False
        if median(losses[-third:]) < 0.9 * median(losses[:third]):
            return False
        first, last, _ = self._starved[names[0]]
        evidence = (
            f"The optimizer ran, but no gradient reached it and no weight changed {between(first, last)}."
        )
        advice = (
            "Check that backward is called, that the gradients are not zeroed between it and the step, "
            "and that nothing detaches the loss from the model."
        )
        self.has_data = True
        self.conclude(first, names, evidence, advice, {"parameters": len(names)})
        return True

    def _has_update(self, step: int) -> bool:
        return self._updated_at is not None and 0 <= step - self._updated_at < EVIDENCE_INTERVAL

    def _is_stale(self, gradient: str, now: Snapshot, before: Snapshot) -> bool:
        """A parameter that was frozen on the way keeps its last gradient, while the others learn."""
        return self._has_update(now.step) and bool(self._moved) and now[gradient] == before.get(gradient)

    def review(self, final: bool) -> None:
        names = self._streaks.lasting(self.steps, final)
        if self.context.warming_up:
            names = [name for name in names if name in self._unowned or self.context.step >= self.steps]
        if not names:
            if not self._was_starved(final):
                self.withdraw()
            return
        streak = self._streaks[names[0]]
        first, size = self._since[streak.first], self._sizes[names[0]]
        everything = len(names) >= self._count > 1 and not math.isnan(size)
        who = f"All {len(names):,} parameters" if everything else listed(names)
        evidence = f"{who} got gradients but did not change {between(first, streak.last)}."
        numbers: dict[str, float] = {"parameters": len(names)}
        if not math.isnan(size):
            evidence += f" The gradient's typical size is {number(size)} in {names[0]}."
            numbers["gradient"] = size
        if names[0] in self._unowned:
            evidence += f" No optimizer holds {'it' if len(names) == 1 else 'them'}."
            advice = (
                "Make the optimizer after the model is complete, from all of its parameters. "
                "To freeze a parameter, turn its gradient off, which also saves the time."
            )
        elif self.context.learning_rate == 0:
            evidence += " The learning rate is 0."
            advice = "Check the learning rate, and that its schedule is as long as the run."
        elif not self._moved and self._is_never_stepped:
            advice = (
                "Check that the optimizer's step is called, or that your own update changes them in place."
            )
        else:
            advice = (
                "Check that the optimizer was given this model's parameters, that its step is called, "
                "and that no group's learning rate is 0. Weights in half precision lose small updates."
            )
        self.conclude(first, names, evidence, advice, numbers)


def _weights(tensors: Snapshot) -> dict[str, bytes]:
    """The statistics of all that is neither a gradient nor a scalar."""
    rows = zip(tensors.layout.names, tensors.table, strict=True)
    return {name: row[_STATISTICS].tobytes() for name, row in rows if row[0] > 1 and not is_gradient(name)}
