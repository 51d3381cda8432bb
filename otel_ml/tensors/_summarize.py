"""Summarise arrays now, or start to and collect the results once their devices get there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from otel_ml.tensors import _host
from otel_ml.tensors._sources import is_tensor, values_of
from otel_ml.tensors._uncompiled import uncompiled
from otel_ml.tensors.summary import Summary

if TYPE_CHECKING:
    import torch

    from otel_ml.tensors._torch_device import Batch


class Pending:
    """Summaries that devices may still be working on. It holds none of the arrays."""

    def __init__(self, summaries: dict[int, Summary], batches: Sequence[Batch] = ()) -> None:
        self._summaries = summaries
        self._batches = batches

    def ready(self) -> bool:
        """Whether `result` would return without waiting. This itself never waits."""
        return all(batch.ready() for batch in self._batches)

    @uncompiled
    def result(self) -> list[Summary]:
        """The summaries, in the order of their arrays."""
        for batch in self._batches:
            self._summaries.update(batch.result())
        self._batches = ()
        return [self._summaries[place] for place in range(len(self._summaries))]


@uncompiled
def summarize(array: object) -> Summary:
    """The statistics and exact exponential histogram, at scale 3, of any array of numbers.

    Raises TypeError for anything else. On an accelerator this waits; `summarize_later` does not.
    """
    return summarize_later([array]).result()[0] if _is_on_device(array) else _summarize_on_host(array)


@uncompiled
def summarize_later(arrays: Sequence[object]) -> Pending:
    """Summarise arrays as they are now, without waiting for any device. They may be changed at once."""
    summaries: dict[int, Summary] = {}
    on_devices: dict[torch.device, dict[int, Any]] = {}
    for place, array in enumerate(arrays):
        if is_tensor(array) and _is_on_device(array):
            on_devices.setdefault(array.device, {})[place] = array
        else:
            summaries[place] = _summarize_on_host(array)
    if not on_devices:
        return Pending(summaries)
    from otel_ml.tensors._torch_device import Batch

    return Pending(summaries, [Batch(device, tensors) for device, tensors in on_devices.items()])


def _is_on_device(array: object) -> bool:
    return is_tensor(array) and not array.is_cpu and not array.is_meta


def _summarize_on_host(array: object) -> Summary:
    if _host.kernel != "numpy" and is_tensor(array) and (span := span_finder()(array)):
        return _host.summarize_spans((span,))
    with values_of(array) as values:
        return _host.summarize_values(values)


@functools.cache
def span_finder() -> Callable[[torch.Tensor], _host.Span | None]:
    """An import statement takes a microsecond even when the module is loaded, too long for each tensor."""
    from otel_ml.tensors._torch_spans import span_of

    return span_of
