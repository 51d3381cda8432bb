"""Look into what loaders and blocks pass around."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from mxnet.io import DataBatch
from mxnet.ndarray import NDArray

MAX_DEPTH, MAX_CHILDREN = 4, 256


def leaves(name: str, value: object, depth: int = MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """Each `NDArray`, named by its path. The symbols that a block is traced with are passed over."""
    if isinstance(value, NDArray):
        yield name, value
    elif depth and isinstance(value, dict | list | tuple):
        children = list(value.items() if isinstance(value, dict) else enumerate(value))
        for key, child in children[:MAX_CHILDREN]:
            yield from leaves(f"{name}_{key}", child, depth - 1)


def first_array(value: Any) -> Any:
    if isinstance(value, NDArray):
        return value
    if type(value) in (list, tuple) and value and isinstance(value[0], NDArray):
        return value[0]
    return next((array for _, array in leaves("", value)), None)


def count_parts(batch: Any) -> int:
    """A batch with more parts than its model takes has labels."""
    if isinstance(batch, DataBatch):
        return len(batch.data or ()) + len(batch.label or ())
    return len(batch) if isinstance(batch, list | tuple) else 1


def size_of_batch(batch: Any) -> int | None:
    array = first_array(batch.data if isinstance(batch, DataBatch) else batch)
    return None if array is None else next(iter(array.shape), None)


class Mean:
    """Of a loss that has a value for each sample, and comes in parts: from devices, or micro-batches."""

    samples = 0

    def share(self, values: Any) -> float:
        """One part's, once all are known."""
        return float(values.sum(dtype=float)) / max(self.samples, 1)


class Means:
    """A loss that comes twice on one device is two terms. On two devices it is one, in two parts."""

    def __init__(self) -> None:
        self._means: dict[Hashable, Mean] = {}
        self._terms: Counter[Hashable] = Counter()

    def __bool__(self) -> bool:
        return bool(self._means)

    def next_micro_batch(self) -> None:
        self._terms.clear()

    def add(self, name: str, loss: Any) -> Mean:
        place = name, loss.context
        self._terms[place] += 1
        mean = self._means.setdefault((name, self._terms[place]), Mean())
        mean.samples += loss.size
        return mean
