"""How long the garbage collector stops the program."""

from __future__ import annotations

import gc
import itertools
import operator
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from otel_ml.telemetry import names
from otel_ml.telemetry.instruments import Instrument

GC_DURATION = Instrument("duration", names.GC_DURATION, "s", "Pause for one garbage collection.", ())


class Pauses:
    """Times garbage collections without running any Python code.

    Python code in a collector's callback is where a pending Ctrl-C would be raised, and it would be lost
    there. So the callback is `getattr(timer, phase, info)`, and each phase is a property that advances an
    iterator.
    """

    def __init__(self) -> None:
        self._pauses: deque[int] = deque(maxlen=100_000)
        started, clock = [time.perf_counter_ns()], iter(time.perf_counter_ns, None)
        start = map(operator.setitem, itertools.repeat(started), itertools.repeat(0), clock)
        lasted = map(operator.sub, clock, map(operator.itemgetter(0), itertools.repeat(started)))
        phases = {"start": start, "stop": map(self._pauses.append, lasted)}
        timer = type("Timer", (), {phase: property(partial(next, each)) for phase, each in phases.items()})
        self._callback: Any = partial(getattr, timer())
        gc.callbacks.append(self._callback)

    def take(self) -> npt.NDArray[np.float64]:
        """The seconds of each since the last call."""
        return np.array([self._pauses.popleft() for _ in range(len(self._pauses))], np.float64) / 1e9

    def close(self) -> None:
        with suppress(ValueError):
            gc.callbacks.remove(self._callback)
