"""A pipeline's stage that is now and then far slower than it usually is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from otel_ml._text import duration, percent
from otel_ml.diagnosis.built_in import BuiltIn
from otel_ml.diagnosis.names import TRAIN
from otel_ml.diagnosis.phrases import times
from otel_ml.store.components import ComponentStats

_LEAST_CALLS, _LEAST_SLOW = 20, 3  # A first call or two may load a model.
_MANY = 100
_BRIEF = 5  # Times `call_seconds`.
_OFTEN = 0.1  # Of a stage's calls.
_SAME_TAIL = 0.7  # A stage with this much of another's tail, and less time in all, runs inside it.


class _Tail(NamedTuple):
    row: ComponentStats
    calls: int
    typical: float
    seconds: float
    gradual: bool  # The slow calls differ widely, and no gap parts them from the rest.


class SlowComponent(BuiltIn):
    id = "slow_component"
    needs = f"{_LEAST_CALLS} calls of a component"

    factor = 5.0
    call_seconds = 0.03
    share = 0.2
    seconds = 0.2

    def on_components(self, rows: Sequence[ComponentStats]) -> None:
        self.withdraw()
        # Outside a training loop, calls that train are whole fits, whose cost differs by design.
        rows = [row for row in rows if row.mode != TRAIN or (self.context.step >= 0 and row.count >= _MANY)]
        # How long a stream lasts is up to its reader.
        rows = [row._replace(duration=row.first_item) if row.first_item.count else row for row in rows]
        self.has_data |= any(row.count >= _LEAST_CALLS for row in rows)
        whole = {(row.pipeline, row.mode): row.sum for row in rows if row.is_pipeline}
        tails = [tail for tail in map(self._tail, rows) if tail is not None]
        tails = [
            tail
            for tail in tails
            if tail.seconds >= self.share / 2 * whole.get((tail.row.pipeline, tail.row.mode), 0)
            and not any(_contains(tail, other) for other in tails)
            and not self._is_queueing(tail)
        ]
        if not tails:
            return
        tails.sort(key=lambda tail: -tail.seconds)
        row, calls, typical, seconds, _ = tails[0]
        total = max(whole.get((row.pipeline, row.mode), row.sum), seconds)
        inside = "" if row.is_pipeline else f" in {row.pipeline}"
        evidence = (
            f"{row.name}{inside} usually takes {duration(row.p50)}, "
            f"but {calls:,} of its {row.count:,} calls took "
            f"about {duration(typical)}, {times(typical / row.p50)} as long. Its p99 is {duration(row.p99)}. "
            f"Those calls make up {percent(seconds / total)} of the pipeline's time."
        )
        advice = (
            "Open the traces of its slowest calls, and see what they share: long inputs, "
            "a cache miss, a retry, or a lock."
        )
        numbers = {
            "p50": row.p50,
            "p99": row.p99,
            "calls": calls,
            "seconds": seconds,
            "share": seconds / total,
        }
        self.conclude(
            0, dict.fromkeys(tail.row.name for tail in tails), evidence, advice, numbers, mode=row.mode
        )

    def _tail(self, row: ComponentStats) -> _Tail | None:
        if row.count < _LEAST_CALLS:
            return None
        bound = max(self.factor * row.p50, row.p50 + self.call_seconds)
        slow = [(middle, count) for middle, count in _buckets(row) if middle >= bound]
        calls = sum(count for _, count in slow)
        if calls < max(_LEAST_SLOW, row.count / 200):
            return None
        # The slowest call is left out of the sum, so that one mishap does not make a tail.
        typical = (sum(middle * count for middle, count in slow) - slow[-1][0]) / (calls - 1)
        typical = min(typical, row.max)
        excess = typical - row.p50
        if excess * calls < max(self.seconds, self.share * row.sum):
            return None
        nearly = (count for middle, count in _buckets(row) if excess / 8 <= middle - row.p50 < excess / 2)
        alike = (count for middle, count in slow if 0.8 * typical <= middle <= 1.25 * typical)
        gradual = sum(nearly) >= 0.2 * calls and sum(alike) < 0.8 * calls
        return _Tail(row, calls, typical, excess * calls, gradual)

    def _is_queueing(self, tail: _Tail) -> bool:
        """Threads that wait their turn at a processor wait for any length of time: briefly, or else often."""
        brief = tail.typical - tail.row.p50 < _BRIEF * self.call_seconds
        return tail.gradual and (brief or tail.calls > _OFTEN * tail.row.count)


def _buckets(row: ComponentStats) -> list[tuple[float, int]]:
    """The middle of each, and its count."""
    offset, counts = row.duration.positive
    scale = row.duration.scale
    return [(2 ** math.ldexp(at + 0.5, -scale), count) for at, count in enumerate(counts, offset) if count]


def _contains(outer: _Tail, inner: _Tail) -> bool:
    if outer is inner or (outer.row.pipeline, outer.row.mode) != (inner.row.pipeline, inner.row.mode):
        return False
    alike = inner.seconds >= _SAME_TAIL * outer.seconds and inner.row.sum < outer.row.sum
    return outer.row.is_pipeline or (alike and not inner.row.is_pipeline)
