"""Walks over an autograd graph, and notes on its nodes, which live and die with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

SCALED = "otel_ml.scaled"  # A scaler multiplied a loss here. The note is that loss, and the scale.
SCORED = "otel_ml.scored"  # A loss module returned this. The note is its pass's tag.


def note(tensor: torch.Tensor, key: str, value: object) -> bool:
    node: Any = tensor.grad_fn
    if node is not None:
        node.metadata[key] = value
    return node is not None


def nearest(losses: list[torch.Tensor], key: str, limit: int) -> tuple[list[tuple[int, Any]], bool]:
    """The notes with none between them and a loss, with their depths; and whether `limit` nodes sufficed."""
    queue: deque[tuple[int, Any]] = deque((0, loss.grad_fn) for loss in losses)
    found = []
    while queue and limit:
        depth, node = queue.popleft()
        if node is not None:
            limit -= 1
            if key in node.metadata:
                found.append((depth, node.metadata[key]))
            else:
                queue.extend((depth + 1, following) for following, _ in node.next_functions)
    return found, not queue


def nodes(losses: list[torch.Tensor], limit: int) -> Iterator[Any]:
    """Each once, and the nearest first."""
    seen = {loss.grad_fn for loss in losses if is_work(loss.grad_fn)}
    queue: deque[Any] = deque(seen)
    while queue and len(seen) < limit:
        yield (node := queue.popleft())
        for following, _ in node.next_functions:
            if following not in seen and is_work(following):
                seen.add(following)
                queue.append(following)


def is_work(node: Any) -> bool:
    """It stands for an operation, and not for a parameter or a constant."""
    return node is not None and type(node).__name__ != "AccumulateGrad"


def operation(node: Any) -> str:
    """Such as `Log`, for `LogBackward0`."""
    return type(node).__name__.partition("Backward")[0]
