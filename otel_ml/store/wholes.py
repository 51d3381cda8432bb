"""Put a sharded tensor together again, from what each worker stored of it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from otel_ml.collections import ModeKeys
from otel_ml.store.errors import TensorUnavailableForStep
from otel_ml.store.summaries import Roster
from otel_ml.tensors import Summary
from otel_ml.tensors.shards import Shard

if TYPE_CHECKING:
    from otel_ml.store.stored_summaries import Place

Stored = Mapping[tuple[str, bool], NDArray[Any]]

FROM_SUMMARY = ("min", "max", "mean", "std", "l2")


class ShardsUnavailable(TensorUnavailableForStep):
    _template = (
        "what the workers saved of {tname!r} at step {step} of mode {mode.name} does not make the whole: "
        "ask for one worker's part"
    )


class Wholes:
    """One mode's steps. Those at which the workers had the same rosters are worked out once."""

    def __init__(self, mode: ModeKeys, places: Mapping[str, Mapping[int, list[Place]]]) -> None:
        self._frames: dict[int, list[tuple[str, Place]]] = {}
        for worker, by_step in places.items():
            for step, found in by_step.items():
                own = ((worker, place) for place in reversed(found) if place.mode is mode)
                self._frames.setdefault(step, []).extend(own)
        self._kinds: dict[int, int] = {}
        self._rosters: list[list[Roster]] = []
        known: dict[tuple[int, ...], int] = {}
        for step, frames in self._frames.items():
            kind = self._kinds[step] = known.setdefault(tuple(id(p.roster) for _, p in frames), len(known))
            if kind == len(self._rosters):
                self._rosters.append([place.roster for _, place in frames])
        self._chosen: dict[tuple[int, str], list[int]] = {}

    def steps(self, name: str) -> list[int]:
        return sorted(step for step in self._frames if self._choose(name, step))

    def parts(self, name: str, step: int) -> list[tuple[str, Place]]:
        return [self._frames[step][at] for at in self._choose(name, step)] if step in self._frames else []

    def _choose(self, name: str, step: int) -> list[int]:
        key = self._kinds[step], name
        if key not in self._chosen:
            self._chosen[key] = _cover(name, self._rosters[key[0]])
        return self._chosen[key]


def is_block(shard: Shard | None) -> bool:
    return shard is None or shard.start is not None


def assemble(shards: Sequence[Shard | None], values: Iterable[NDArray[Any] | None]) -> NDArray[Any] | None:
    """None if a part was not saved, or does not say where it lies."""
    blocks = []
    for shard, value in zip(shards, values, strict=True):
        if shard is None or value is None:
            return value
        if shard.start is None or not len(shard.start) == len(shard.whole) == value.ndim:
            return None
        if value.size:
            blocks.append(
                (tuple(slice(at, at + n) for at, n in zip(shard.start, value.shape, strict=True)), value)
            )
    if (
        not shards
        or shards[0] is None
        or sum(value.size for _, value in blocks) != math.prod(shards[0].whole)
    ):
        return None
    try:
        whole = np.zeros(shards[0].whole, blocks[0][1].dtype if blocks else np.float32)
        for place, value in blocks:
            whole[place] = value
    except ValueError:
        return None
    return whole


def reduction(op: str, stored: Sequence[tuple[int, Stored]], summary: Summary) -> float | None:
    """The whole's, from each shard's size and reductions. None if it does not follow from them."""
    plain, of_abs = op.removeprefix("abs_"), op.startswith("abs_")
    if op in FROM_SUMMARY:
        return float(getattr(summary, op))
    if op == "variance":
        return summary.std**2

    def of_shards(name: str) -> NDArray[np.float64]:
        return np.array([each[name, of_abs].item() for _, each in stored], np.float64)

    sizes = [size for size, _ in stored]
    try:
        values = of_shards(plain)
        with np.errstate(all="ignore"):
            if plain in ("std", "variance"):  # Of absolute values, which the summary does not tell.
                means, variances = of_shards("mean"), values**2 if plain == "std" else values
                spread = np.average(
                    variances + (means - np.average(means, weights=sizes)) ** 2, weights=sizes
                )
                return math.sqrt(spread) if plain == "std" else float(spread)
            if plain == "mean":
                return float(np.average(values, weights=sizes))
            ways: Any = {"min": np.min, "max": np.max, "sum": np.sum, "l1": np.sum, "prod": np.prod}
            return float({**ways, "l2": np.linalg.norm}[plain](values))
    except (KeyError, ValueError, ZeroDivisionError):
        return None


def _cover(name: str, rosters: list[Roster]) -> list[int]:
    """Which of them hold each element once between them."""
    pieces: dict[str, int] = {}
    whole, size = None, 0
    for at, roster in enumerate(rosters):
        if name not in roster.rows:
            continue
        if (shard := roster.shards.get(name)) is None:
            return [at]
        shape, whole = roster.shapes[roster.rows[name]], shard.whole if whole is None else whole
        if (
            shard.piece is not None
            and shard.piece not in pieces
            and shard.whole == whole
            and shape is not None
        ):
            pieces[shard.piece] = at
            size += math.prod(shape)
    return list(pieces.values()) if whole is not None and size == math.prod(whole) else []
