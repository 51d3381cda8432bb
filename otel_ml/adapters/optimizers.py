"""Optimizers' settings become hyperparameters: `lr` of the first, `optimizer_2.lr` of the second."""

from __future__ import annotations

from collections.abc import Mapping

from otel_ml.recording.recorder import Recorder

_MOST = 8  # A search may make thousands.


class OptimizerSettings:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._count = recorder, 0

    def add(self, kind: str, settings: Mapping[str, object]) -> None:
        """What the user gave under the same name stands."""
        self._count += 1
        if self._count <= _MOST:
            key = "optimizer" if self._count == 1 else f"optimizer_{self._count}"
            prefix = "" if self._count == 1 else f"{key}."
            described = {key: kind, **{prefix + name: value for name, value in settings.items()}}
            self._recorder.hyperparameters = described | self._recorder.hyperparameters
