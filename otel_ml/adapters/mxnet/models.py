"""Which blocks are models, and what their tensors are called.

Nothing here keeps a block alive or is stored on one, so models are freed, copied and pickled as before.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from mxnet import gluon

Named = list[tuple[str, Any]]


def blocks_in(block: Any) -> list[Any]:
    found: list[Any] = []
    block.apply(found.append)
    return found


def parameters_in(block: Any) -> list[Any]:
    """Unlike `collect_params`, it never warns or raises over how the model is put together."""
    return list({id(each): each for part in blocks_in(block) for each in part.params.values()}.values())


def is_loss(block: Any) -> bool:
    return isinstance(block, gluon.loss.Loss) or type(block).__name__.endswith(("Loss", "Criterion"))


class Names:
    """Gluon's own. A model's copy has the same, so a second of one name, while the first lives, is `#2`."""

    def __init__(self) -> None:
        self._given: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._owners: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # The names of losses that were seen in one pass only, with that pass.
        self._fleeting: dict[type, dict[str, weakref.ref[Any]]] = {}
        self.watched: weakref.WeakSet[Any] = weakref.WeakSet()

    def of(self, thing: Any) -> str:
        """Of a parameter or a block."""
        return self._given.get(thing) or self._give(thing, thing.name or type(thing).__name__.lower())

    def of_loss(self, block: Any, work: object) -> str:
        """Gluon numbers each new one, so one that is made for every batch takes the last one's name."""
        fleeting = self._fleeting.setdefault(type(block), {})
        name = self._given.get(block)
        if name is None:
            spare = (name for name, only_pass in fleeting.items() if only_pass() is not work)
            name = self._given[block] = next(spare, None) or self.of(block)
            fleeting[name] = weakref.ref(work)
        elif name in fleeting and fleeting[name]() is not work:
            del fleeting[name]
        return name

    def named(self, things: Iterable[Any]) -> Named:
        return [(self.of(each), each) for each in things]

    def watch(self, block: Any, name: str | None) -> None:
        self.watched.add(block)
        if name is not None:
            for each in (*parameters_in(block), *blocks_in(block)):
                self._give(each, name if each is block else f"{name}_{each.name.removeprefix(block.prefix)}")

    def _give(self, thing: Any, name: str) -> str:
        candidates = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        free = next(each for each in candidates if self._owners.get(each, thing) is thing)
        self._given[thing], self._owners[free] = free, thing
        return free
