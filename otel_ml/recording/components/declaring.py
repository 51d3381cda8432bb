"""What a component is called and measured by. Whatever is wrong with that is refused here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Set
from itertools import pairwise
from numbers import Real
from typing import Any

from otel_ml._faults import warn_once
from otel_ml.collections import ModeKeys
from otel_ml.telemetry import names
from otel_ml.telemetry.step import EVAL, PREDICT, TRAIN

DURATION = names.COMPONENT_DURATION
MAX_NAME = 200
MAX_BUCKETS = 200

_METRIC_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_./-]{0,254}")  # OpenTelemetry's rule.


class Component:
    """A value: equal ones share their series, and one may be made before any run.

    With no `mode`, a call has that of the component or marked step around it, or else predicts.
    `buckets` are those of `histogram`. One of another name is kept beside ours, and None leaves only spans.
    """

    __slots__ = ("_variants", "buckets", "histogram", "key", "mode", "name")

    def __init__(
        self,
        name: str,
        buckets: Iterable[float] | None = None,
        histogram: str | None = DURATION,
        mode: ModeKeys | str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be text that is not empty, not {name!r:.80}")
        if len(name) > MAX_NAME:
            warn_once(
                "long component", f"a component's name is cut to {MAX_NAME} characters: {name!r:.40}..."
            )
        self.name = name.encode(errors="replace").decode()[:MAX_NAME]
        self.buckets = None if buckets is None else checked_buckets(buckets)
        self.histogram = histogram if histogram in (None, DURATION) else checked_histogram(histogram)
        self.mode = None if mode is None else _checked_mode(mode)
        self.key = repr((self.name, self.buckets, self.histogram, self.mode))  # Text remembers its hash.
        self._variants: dict[str, Component] = {}

    def named(self, name: str) -> Component:
        return Component(name, self.buckets, self.histogram, self.mode)

    def in_mode(self, mode: str | None) -> Component:
        if mode is None or mode == self.mode:
            return self
        if mode not in self._variants:
            self._variants[mode] = Component(self.name, self.buckets, self.histogram, mode)
        return self._variants[mode]


def checked_buckets(value: Any, key: str = "buckets") -> tuple[float, ...]:
    """Prometheus's client ends a list with infinity, which OpenTelemetry implies."""

    def refused(problem: str) -> ValueError:
        return ValueError(f"{key} must be a list of seconds in rising order, but {problem}")

    if isinstance(value, str | bytes | Mapping | Set) or not isinstance(value, Iterable):
        raise refused(f"it is {value!r:.80}")
    bounds = []
    for bound in value:
        if isinstance(bound, bool) or not isinstance(bound, Real) or bound < 0 or bound != bound:
            raise refused(f"it holds {bound!r:.80}")
        bounds.append(float(bound) if bound < 1e300 else math.inf)
        if len(bounds) > MAX_BUCKETS:
            raise refused(f"it holds more than {MAX_BUCKETS}")
    for earlier, later in pairwise(bounds):
        if later <= earlier:
            raise refused(f"{later:g} follows {earlier:g}")
    if not (finite := tuple(filter(math.isfinite, bounds))):
        raise refused("it holds none")
    return finite


def checked_histogram(value: Any, key: str = "histogram") -> str:
    if not isinstance(value, str) or not _METRIC_NAME.fullmatch(value):
        raise ValueError(
            f"{key} must be a metric's name: a letter, and then up to 254 letters, digits, '_', '.', '-' "
            f"and '/', not {value!r:.80}"
        )
    ours = {name for name in vars(names).values() if isinstance(name, str) and name.startswith("ml.")}
    if value != DURATION and (value.lower() in ours or value.lower().startswith(names.TENSOR_PREFIX)):
        raise ValueError(f"{key} must be a name of your own, and {value!r} is one of otel-ml's")
    return value


def _checked_mode(mode: object) -> str:
    name = mode.name if isinstance(mode, ModeKeys) else mode
    if not isinstance(name, str) or name.lower() not in (TRAIN, EVAL, PREDICT):
        raise ValueError(f'mode must be "train", "eval" or "predict", not {mode!r:.80}')
    return name.lower()
