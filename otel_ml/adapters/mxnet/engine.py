"""Getting values out of MXNet's engine, which runs behind the program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from otel_ml._faults import warn_once
from otel_ml.recording.recorder import Recorder
from otel_ml.telemetry.step import Step

Use = Callable[[Step, NDArray[Any]], None]


class Engine:
    """It raises an operator's error only once, at whoever waits first. If we do, the program is owed it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.failure: Exception | None = None

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def report_failure(self) -> None:
        """No call of the program's is left to raise it from."""
        if self.failure is not None:
            warn_once("mxnet failure", f"an MXNet operator failed: {str(self.failure).strip()[-300:]}")

    def fetch(self, array: Any) -> NDArray[Any] | None:
        """Waits for it. None if it could not be computed."""
        try:
            array.wait_to_read()
        except Exception as error:
            self.failure = self.failure or error
            return None
        if array.stype != "row_sparse":
            return array.asnumpy()  # type: ignore[no-any-return]
        dense = np.zeros(array.shape, array.dtype)  # Rows that are never written to take no memory.
        if (rows := array.indices).size:
            dense[rows.asnumpy()] = array.data.asnumpy()
        return dense

    def fetch_later(self, step: Step, array: Any, use: Use) -> None:
        """The copy is queued like any other operator, and keeps it from changes in place."""
        copy = nd.identity(nd.NDArray.detach(array))  # Also of an `mx.np` array, and cheaper than `copy`.
        step.wait_for(_Late(self, copy, use, self.steps_finished() + 2))

    def steps_finished(self) -> int:
        last = self._recorder.last
        return 0 if last is None else last.global_number + 1


class _Late:
    """The engine cannot be asked whether it is done. With a further step queued, waiting never idles it."""

    is_scalar: ClassVar[bool] = True

    def __init__(self, engine: Engine, array: Any, use: Use, ready_at: int) -> None:
        self._engine, self._array, self._use, self._ready_at = engine, array, use, ready_at

    def ready(self) -> bool:
        return self._engine.steps_finished() >= self._ready_at

    def finish(self, step: Step) -> None:
        if (values := self._engine.fetch(self._array)) is not None:
            with np.errstate(all="ignore"):
                self._use(step, values)
