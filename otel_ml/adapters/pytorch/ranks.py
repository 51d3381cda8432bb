"""What having other ranks changes about the tensors that a step has read."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from otel_ml.adapters.pytorch.replicas import Replicas, is_distributed
from otel_ml.recording.lane import FINGERPRINT
from otel_ml.telemetry.step import GRADIENT_PREFIX, OPTIMIZER_PREFIX, Step

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.models import Named
    from otel_ml.adapters.pytorch.wrapping import End
    from otel_ml.recording.catalog import Look
    from otel_ml.recording.recorder import Recorder


class Ranks:
    """Every rank reads its replicas, and one exports them.

    The others would only wait for that one meanwhile. This way they have `grad_norm` too, and like budgets.
    """

    def __init__(self, recorder: Recorder, replicas: Replicas) -> None:
        self._recorder, self._replicas = recorder, replicas
        self._rosters: set[str] = set()  # Those that the run has.

    def weights_read(self, step: Step, look: Look, parameters: Named) -> None:
        if self._recorder.ranks > 1:
            self._label(step, ((name, each, each) for name, each in parameters))
        if any(FINGERPRINT in due for _, due in look) and not self._replicas.count_apart():
            from otel_ml.adapters.pytorch import fingerprints

            started = time.thread_time_ns()
            fingerprints.take(step, parameters, self._replicas, self._rosters)
            self._recorder.pipeline.budget.summaries.charge(time.thread_time_ns() - started)

    def gradients_read(self, step: Step, parameters: Named) -> None:
        if self._recorder.ranks > 1:
            self._replicas.note_training()
            self._label(
                step, ((GRADIENT_PREFIX + n, each.grad, each) for n, each in parameters if each.is_leaf)
            )

    def state_read(self, step: Step, optimizer: Any, parameters: Named) -> None:
        if self._recorder.ranks > 1:
            named = (
                (f"{OPTIMIZER_PREFIX}{name}/{key}", value, parameter)
                for name, parameter in parameters
                for key, value in optimizer.state.get(parameter, {}).items()
            )
            self._label(step, named)

    def _label(self, step: Step, named: Iterable[tuple[str, Any, Any]]) -> None:
        """Each name comes with its tensor, and the parameter that it is of."""
        from otel_ml.tensors.shards import Shard, shard_of

        catalog, once = self._recorder.catalog, self._recorder.options.settings.include_workers == "one"
        slices = self._replicas.flat_slices()
        for name, tensor, parameter in named:
            if (reading := step.readings.get(name)) is None or reading.by_hand:
                continue
            if is_distributed(tensor):  # What was read may have been made from its local part.
                reading.shard = shard_of(tensor)
            elif id(parameter) in slices:
                whole, start, size = slices[id(parameter)]
                if reading.shape == (size,):  # Otherwise it was gathered at the time.
                    reading.shard = Shard((whole,), f"{start}+{size}", (start,))
            if once and self._replicas.is_copy(tensor if is_distributed(tensor) else parameter):
                reading.replica, reading.raw = True, None
                for use in map(catalog.use, reading.uses):  # smdebug goes by any one rank's collections.
                    catalog.list_member(use, name)


def group_made(args: tuple[Any, ...], kwargs: dict[str, Any]) -> End:
    """Only now may the process have learnt its rank."""
    from otel_ml.adapters import session

    return lambda result, error: session.regroup()
