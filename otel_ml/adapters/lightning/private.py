"""Every use of Lightning's private API, but for the functions that the adapter wraps by name."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def dispatcher(package: str) -> Any:
    """The module through which the trainer calls every hook."""
    return sys.modules.get(f"{package}.trainer.call")


def results_class(package: str) -> Any:
    module = sys.modules.get(f"{package}.trainer.connectors.logger_connector.result")
    return getattr(module, "_ResultCollection", None)


def batches_that_stepped(trainer: Any) -> int:
    """The step that loggers are given. Unlike `global_step`, it counts optimizers that take turns once."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def unscales_by_itself(optimizer: Any) -> bool:
    """A fused optimizer gets its gradients with the loss scaler's factor still in them."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


class Logged:
    """What `self.log` has gathered in one of the trainer's loops, under the names that loggers get.

    Only values that Lightning has computed are looked at. The public `trainer.logged_metrics` would compute
    them, which can be a device sync or a collective. Raises AttributeError if they are kept elsewhere.
    """

    def __init__(self, trainer: Any) -> None:
        self._results, self._connector = trainer._results, trainer._logger_connector
        self._name = self._results._forked_name
        self._seen: dict[str, object] = {}
        self.of_epoch()  # Those of an earlier evaluation are still there.

    def of_step(self) -> dict[str, Any]:
        stepwise = (each for each in self._results.values() if each.meta.on_step)
        return self._new((self._name(each, True)[1], each._forward_cache) for each in stepwise)

    def of_epoch(self) -> dict[str, Any]:
        computed = self._connector._callback_metrics
        names = (self._name(each, False)[1] for each in self._results.values() if each.meta.on_epoch)
        return self._new((name, computed.get(name)) for name in names)

    def _new(self, values: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        new = {
            name: value for name, value in values if value is not None and value is not self._seen.get(name)
        }
        self._seen.update(new)
        return new


def logged_name(results: Any, key: str) -> str:
    """The name that `self.log` was given."""
    return str(results[key].meta.name)
