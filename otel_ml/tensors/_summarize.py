"""Summarise arrays now, or start to and collect the results once their devices get there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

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
    spans: dict[int, _host.Span] = {}
    on_devices: dict[torch.device, dict[int, Any]] = {}
    for place, array in enumerate(arrays):
        if is_tensor(array) and _is_on_device(array):
            on_devices.setdefault(array.device, {})[place] = array
        elif span := span_in_host(array):
            spans[place] = span
        else:
            summaries[place] = _summarize_on_host(array)
    summaries.update(zip(spans, _host.summarize_each(list(spans.values()), arrays), strict=True))
    if not on_devices:
        return Pending(summaries)
    from otel_ml.tensors._torch_device import Batch

    return Pending(summaries, [Batch(device, tensors) for device, tensors in on_devices.items()])


def _is_on_device(array: object) -> bool:
    return is_tensor(array) and not array.is_cpu and not array.is_meta


def _summarize_on_host(array: object) -> Summary:
    if span := span_in_host(array):
        return _host.summarize_each([span], array)[0]
    with values_of(array) as values:
        return _host.summarize_values(values)


def span_in_host(array: object) -> _host.Span | None:
    """Where the C kernel can read an ordinary array as it lies."""
    if _host.kernel == "numpy":
        return None
    if type(array) is np.ndarray:
        is_plain = array.dtype.char in "efd" and array.dtype.isnative and array.flags.forc
        return (array.ctypes.data, array.size, array.dtype.char) if is_plain else None
    return _span_finder()(array) if is_tensor(array) else None


@functools.cache
def _span_finder() -> Callable[[torch.Tensor], _host.Span | None]:
    """An import statement takes a microsecond even when the module is loaded, too long for each tensor."""
    from otel_ml.tensors._torch_spans import span_of

    return span_of
