"""Steps that have become slower than they were."""

from __future__ import annotations

from typing import NamedTuple

from otel_ml._text import duration
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.context import Stretch
from otel_ml.diagnosis.names import BACKWARD, CHECKPOINT, DATA, OTHER, WAIT
from otel_ml.diagnosis.phrases import times

_BASELINE = 3  # Stretches, of which the middle one is taken.
_ADVICE = {
    DATA: "Look at the storage and the loader: a cache that ran out, or later files that cost more.",
    OTHER: "Look in the loop's own code for something that grows, such as a list that is summed or logged.",
    BACKWARD: "Look for a graph that is kept from step to step, or for denormal numbers.",
}
_EVERYWHERE = "Look for another job on the machine, throttling, swapping, or inputs that grow."


class _Slow(NamedTuple):
    since: int
    base: Stretch
    now: Stretch
    phase: str  # That grew most.
    local: bool  # The others did not.
    plain: bool


class Slowdown(BuiltIn):
    """A machine's own speed wanders, and all phases with it, so that takes twice the evidence."""

    id = "slowdown"
    needs = "the times of 40 train steps"
    restarts = True

    factor = 1.5
    step_seconds = 0.005
    seconds = 0.5

    def __init__(self) -> None:
        self._early: list[Stretch] = []
        self._previous: Stretch | None = None
        self._since: int | None = None
        self._latest: _Slow | None = None
        self._stretches = 0
        self._lost = 0.0
        self._marked = False  # So plain that it stands even if it passes.

    def review(self, final: bool) -> None:
        for stretch in self.context.stretches:
            if len(self._early) < _BASELINE:
                self._early.append(stretch)
            else:
                self.has_data = True
                self._see(stretch)
            self._previous = stretch
        if final and self._latest is not None and self._latest.plain:
            self._say(self._latest)  # No second stretch will come.

    def _see(self, now: Stretch) -> None:
        base = sorted(self._early, key=lambda each: each.own)[_BASELINE // 2]
        more_work = now.work / base.work if now.work > base.work > 0 else 1
        usual = base.own * more_work
        growth = {
            phase: spent - base.medians.get(phase, 0) * more_work
            for phase, spent in now.medians.items()
            if phase not in (WAIT, CHECKPOINT)
        }
        phase = max(growth, key=growth.__getitem__, default=OTHER)
        rest, rest_before = (
            now.own - now.medians.get(phase, 0),
            usual - base.medians.get(phase, 0) * more_work,
        )
        local = rest_before > 0 and rest - rest_before < 0.2 * (now.own - usual)
        factor = self.factor if local else self.factor**2
        longer_episodes = not local and BACKWARD in growth and self.context.experience.may_be_episodes
        if now.quick < max(factor * usual, usual + self.step_seconds) or not usual or longer_episodes:
            self._since, self._latest, self._stretches, self._lost = None, None, 0, 0.0
            if not self._marked:
                self.withdraw()
            return
        if self._since is None:
            before = self._previous or base  # It may have begun late in that stretch.
            self._since = before.start_of_last(
                (before.total - base.total) / max(now.total - base.total, 1e-9)
            )
        self._stretches += 1
        self._lost += (now.own - usual) * now.steps
        plain = local and now.quick >= 2 * self.factor * usual and self._lost > 0.1 * self.context.seconds
        self._latest = _Slow(self._since, base, now, phase, local, plain)
        if self._stretches > 1:
            self._say(self._latest)

    def _say(self, slow: _Slow) -> None:
        if self._lost < self.seconds:
            return
        since, base, now, phase, local, self._marked = slow
        evidence = (
            f"A step took {duration(base.own)} at first, and {duration(now.own)} by step {now.last:,}: "
            f"{times(now.own / base.own)} as long. "
            f"That has cost {duration(self._lost)} since step {since:,}."
        )
        if len(now.medians.keys() - {WAIT, CHECKPOINT}) > 1:
            evidence += (
                f" The phase {phase} grew most, from {duration(base.medians.get(phase, 0))} "
                f"to {duration(now.medians[phase])}."
            )
        advice = _ADVICE.get(phase, f"Profile a late step's {phase} with OTEL_ML_PROFILE_STEPS.")
        numbers = {"before": base.own, "after": now.own, "factor": now.own / base.own, "seconds": self._lost}
        self.conclude(since, phase, evidence, advice if local else _EVERYWHERE, numbers)
