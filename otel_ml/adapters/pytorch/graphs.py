"""Walks over an autograd graph, and notes on its nodes, which live and die with it."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from otel_ml.adapters.pytorch import private

SCALED = "otel_ml.scaled"  # A scaler multiplied a loss here. The note is that loss, and the scale.
SCORED = "otel_ml.scored"  # A loss module or function returned this. The note is its pass's tag.
RETURNED = "otel_ml.returned"  # A module returned scalars. The note says which, by the node's output.

_LONGEST_STEM = 8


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


def stem(loss: torch.Tensor) -> Iterator[tuple[Any, int]]:
    """The nodes of which `loss` is a function alone, as when it is scaled; each with its output's number."""
    edges: list[tuple[Any, int]] = [(loss.grad_fn, loss.output_nr)]
    for _ in range(_LONGEST_STEM):
        if len(edges := [edge for edge in edges if edge[0] is not None]) != 1:
            return
        yield edges[0]
        edges = list(edges[0][0].next_functions)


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


def first_number(losses: list[torch.Tensor], limit: int) -> int:
    """That of the oldest node behind these losses, or -1 if there are too many to tell."""
    walk = nodes(losses, sys.maxsize)
    first = min(map(private.node_number, itertools.islice(walk, limit)), default=-1)
    return first if next(walk, None) is None else -1


def is_work(node: Any) -> bool:
    """It stands for an operation, and not for a parameter or a constant."""
    return node is not None and type(node).__name__ != "AccumulateGrad"


def operation(node: Any) -> str:
    """Such as `Log`, for `LogBackward0`."""
    return type(node).__name__.partition("Backward")[0]
