"""Updates that are out of scale with the weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from otel_ml._text import number
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import between, listed, rate_now, times
from otel_ml.diagnosis.sampling import Streaks, median
from otel_ml.diagnosis.snapshot import is_bias
from otel_ml.store.notes import UPDATES, Note

_USUAL = "Around 0.001 is usual."
_JOLT = 5  # Times `high`: one such update wipes the weights out, which makes later ones look modest.
_LONE = 2.5  # Times `high`, for a layer among others whose updates are sound.
_ONE_LAYER = 0.001  # Of `low`, for a layer among others that move.
_FINE_TUNING = 0.01  # Of `low`, for a model that was trained before.
_SLIP = 5000  # A group whose learning rate is so many times below the next was hardly meant to be.


class _Jolt(NamedTuple):
    step: int
    ratios: dict[str, float]
    loss: float
    worst: float = math.nan  # Of the losses that followed, once they are known.


class UpdateRatio(BuiltIn):
    """Biases are left out: they start at zero, so that any update is large."""

    id = "update_ratio"
    needs = "the optimizer's updates"
    restarts = True

    high = 0.1
    low = 1e-5
    steps = 50

    def __init__(self) -> None:
        self._step = -1
        self._ratios: dict[str, float] = {}  # The latest step's, over all its optimizers.
        self._judged = True
        self._large, self._small = Streaks(), Streaks()
        # What once had sound updates and has slowed since has converged: the whole model, and single layers.
        self._sound = False
        self._lively: set[str] = set()
        self._moving: set[str] = set()  # Those whose updates have reached `low`.
        self._slighted: dict[str, float] = {}  # Learning rates far below those of the other groups.
        self._jolt: _Jolt | None = None

    def on_note(self, note: Note) -> None:
        if note.kind != UPDATES or note.mode != TRAIN or note.step is None:
            return
        ratios = {n: r for n, r in note.data.get("ratios", {}).items() if math.isfinite(r) and not is_bias(n)}
        if ratios:
            if note.step != self._step:
                self._judge()
                self._step, self._ratios, self._slighted = note.step, {}, {}
            self._ratios.update(ratios)
            self._slighted.update(_far_below(note.data.get("rates", {})))
            self._judged = False

    def review(self, final: bool) -> None:
        self._judge()
        if self._was_jolted(final):
            return
        if names := self._large.lasting(
            self.steps, final and self._step > 10 and not self.context.has_learnt
        ):
            names.sort(key=lambda name: -self._ratios[name])
            self._say(names, self._large[names[0]].first, self._step, self._ratios, "Lower")
        elif not self.context.warming_up and (names := self._small.lasting(self.steps, final)):
            self._say(names, self._small[names[0]].first, self._step, self._ratios, "Raise")
        else:
            self.withdraw()

    def _judge(self) -> None:
        ratios, context = self._ratios, self.context
        if self._judged:
            return
        self._judged = self.has_data = True
        large = {name: ratio for name, ratio in ratios.items() if ratio >= self.high}
        # A last layer with nothing to learn shrinks towards zero, which makes its updates look large.
        lone = len(large) == 1 < len(ratios) and max(large.values()) < _LONE * self.high
        self._large.update(self._step, () if lone else large)
        least = _JOLT * self.high if self._jolt is None else 2 * max(self._jolt.ratios.values())
        if large and max(large.values()) >= least and not self._was_harmed():
            before = context.losses.values[context.losses.steps <= self._step]
            self._jolt = _Jolt(self._step, large, abs(median(before[-9:])))

        self._small.update(self._step, self._too_small(ratios))

    def _too_small(self, ratios: dict[str, float]) -> list[str]:
        """A layer that does not move at all is for `not_updating`, unless a tiny rate accounts for it."""
        context = self.context
        low = self.low * (_FINE_TUNING if context.pretrained or context.resumed else 1)
        self._sound |= median(list(ratios.values())) >= low or max(ratios.values()) >= 100 * self.low
        self._moving.update(name for name, ratio in ratios.items() if ratio >= self.low)
        self._lively.update(name for name, ratio in ratios.items() if ratio >= self.low * _ONE_LAYER)
        if slighted := [name for name in ratios if name in self._slighted and name not in self._moving]:
            return slighted
        if self._sound or context.has_learnt:
            return [name for name, ratio in ratios.items() if ratio and name not in self._lively]
        if any(ratios.values()) or 0 < context.learning_rate < low:
            return [name for name, ratio in ratios.items() if ratio < low]
        return []

    def _was_harmed(self) -> bool:
        """Weights that start tiny get such updates too, and come to no harm. The loss tells which it was."""
        if (jolt := self._jolt) is None:
            return False
        wiped = max(jolt.ratios.values()) >= 2 * _JOLT * self.high
        return jolt.worst >= (2.5 if wiped else 10) * max(jolt.loss, abs(self.context.first_loss)) > 0

    def _was_jolted(self, final: bool) -> bool:
        jolt, context = self._jolt, self.context
        if jolt is None:
            return False
        if math.isnan(jolt.worst):
            if len(after := context.losses.values[context.losses.steps > jolt.step][:20]) < 20 and not final:
                return False
            self._jolt = jolt = jolt._replace(worst=float(after.max(initial=0)))
        if not self._was_harmed():
            self._jolt = None
            return False
        # RMSprop's first update is ten times its later ones, and most models get over that.
        may_recover = context.has_learnt or (not final and context.step < jolt.step + 2 * self.steps)
        if may_recover and max(jolt.ratios.values()) < 10 * _JOLT * self.high:
            return False
        names = sorted(jolt.ratios, key=lambda name: -jolt.ratios[name])
        effect = f" The loss then went from {number(jolt.loss)} to {number(jolt.worst)}."
        self._say(names, jolt.step, jolt.step, jolt.ratios, "Lower", effect)
        return True

    def _say(
        self, names: list[str], first: int, last: int, ratios: dict[str, float], verb: str, effect: str = ""
    ) -> None:
        ratio = ratios[names[0]]
        amount = times(ratio) if ratio >= 1 else f"{number(ratio)} of"
        which = "One update" if first == last else "Each update that was measured"
        evidence = f"{which} {between(first, last)} changed {names[0]} by about {amount} its size. {_USUAL}"
        evidence += f" The same goes for {listed(names[1:])}." if names[1:] else ""
        advice = f"{verb} the learning rate{rate_now(self.context.learning_rate)}"
        advice += ", or warm it up." if verb == "Lower" else ", and check its schedule and each group's own."
        if verb == "Lower" and first < last:
            advice = self.context.doubt_of_zeroing + advice
        if verb == "Raise" and names[0] in self._slighted:
            advice = (
                f"Its parameter group's learning rate is {number(self._slighted[names[0]])}, far below the "
                "others'. Raise it, or freeze the group if it is not meant to learn."
            )
        self.conclude(first, names, evidence + effect, advice, {"ratio": ratio})


def _far_below(rates: Mapping[str, float]) -> dict[str, float]:
    """Those under a wide gap. Rates that decay from layer to layer have none."""
    levels = sorted({rate for rate in rates.values() if rate > 0})
    bound = max((low for low, high in pairwise(levels) if high >= _SLIP * low), default=0)
    return {name: rate for name, rate in rates.items() if 0 < rate <= bound}
