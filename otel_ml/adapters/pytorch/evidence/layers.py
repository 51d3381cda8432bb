"""Which module made an autograd node.

Autograd numbers its nodes as it makes them, and each call of a module leaves the numbers at its start and
end in a trail. That is all that an ordinary step pays for.
"""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from otel_ml.adapters.pytorch.context import Context


class Call(NamedTuple):
    name: str
    module: torch.nn.Module
    model: str | None  # The label of the model that the module is part of. A loss is part of none.
    start: int  # The number of its first node,
    end: int  # and the one after its last.

    @property
    def has_weights(self) -> bool:
        return next(self.module.parameters(recurse=False), None) is not None


class Calls:
    """Those of this thread that ended after node `since` was made, or just before, in that order."""

    def __init__(self, context: Context, since: int) -> None:
        recent = list(itertools.takewhile(lambda each: each[2] >= since, reversed(context.nesting.trail)))
        known = _modules(context, {key for key, _, _ in recent})
        self.all = [
            Call(*known[key], start, end)
            for key, start, end in reversed(recent)
            if key in known and (end > since or start == end)
        ]
        self._ends = [call.end for call in self.all]
        self._layers = [call for call in self.all if call.model is not None and call.has_weights]
        self._layer_ends = [call.end for call in self._layers]

    def around(self, node: int) -> Iterator[Call]:
        """Innermost first."""
        later = itertools.islice(self.all, bisect_right(self._ends, node), None)
        return (call for call in later if call.start <= node)

    def layer_before(self, node: int) -> Call | None:
        """The last with weights of its own that had ended by then."""
        index = bisect_right(self._layer_ends, node)
        return self._layers[index - 1] if index else None

    def layers_after(self, node: int) -> Iterator[Call]:
        later = itertools.islice(self._layers, bisect_right(self._layer_ends, node), None)
        return (call for call in later if call.start > node)


def _modules(context: Context, wanted: set[int]) -> dict[int, tuple[str, torch.nn.Module, str | None]]:
    models, known = context.models, {}
    roots = [(module, root) for module, root in context.roots.items() if id(module) in wanted]
    for module, root in roots:
        if root.is_model and id(module) not in known:
            whole, names = models.whole(module), models.layer_names(module)
            label: str | None = models.label(whole)
            known.update({id(each): (names[id(each)], each, label) for each in (*whole.modules(), module)})
    for module, root in roots:
        if root.is_loss or id(module) not in known:
            known[id(module)] = root.name, module, None
    return known
