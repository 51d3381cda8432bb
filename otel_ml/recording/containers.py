"""The arrays in a nest of containers, each named by its path, such as `params/dense/0/kernel`."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np

from otel_ml._faults import warn_once
from otel_ml.tensors.jax_arrays import is_tracer

MAX_DEPTH = 32
MAX_LEAVES = 10_000
MAX_ITEMS = 100_000  # Looked at in all, arrays or not.
MAX_PATH = 1000

_ARRAY_METHODS = ("__array__", "__dlpack__", "toarray")
_PLAIN = (Number, np.generic, str, bytes)

Children = Iterable[tuple[object, Any]]


def leaves(name: str, value: Any) -> dict[str, Any]:
    """What is no container is its own leaf. Inside one, whatever holds no numbers is passed over."""
    children = _children(value)
    if children is None:
        return {name: value}
    walk = _Walk(name)
    walk.enter(name, value, children)
    if walk.items and not walk.found:
        raise TypeError(f"this {type(value).__name__} holds no array")
    return walk.found


class _Walk:
    def __init__(self, name: str) -> None:
        self._name = name
        self._inside: list[int] = []
        self.found: dict[str, Any] = {}
        self.items = 0

    def enter(self, path: str, container: object, children: Children) -> None:
        self._inside.append(id(container))
        for place, (key, child) in enumerate(children):
            self.items += 1
            if self.items > MAX_ITEMS:
                self._leave_out(f"its first {MAX_ITEMS:,} items")
                break
            self._visit(f"{path}/{_label(key, place)}", child)
        self._inside.pop()

    def _visit(self, path: str, value: Any) -> None:
        if id(value) in self._inside:
            return  # It points back at a container whose leaves have their names.
        children = _children(value)
        if children is None and not _holds_numbers(value):
            return
        if len(path) > MAX_PATH:
            self._leave_out(f"names of {MAX_PATH:,} characters")
        elif children is None:
            self._keep(path, value)
        elif len(self._inside) >= MAX_DEPTH:
            self._leave_out(f"a depth of {MAX_DEPTH}")
        else:
            self.enter(path, value, children)

    def _keep(self, path: str, leaf: Any) -> None:
        if len(self.found) >= MAX_LEAVES:
            self._leave_out(f"its first {MAX_LEAVES:,} arrays")
            self.items = MAX_ITEMS
            return
        # The keys 1 and "1" read alike.
        self.found[path if path not in self.found else f"{path}#{len(self.found)}"] = leaf

    def _leave_out(self, limit: str) -> None:
        warn_once(("container", self._name), f"{self._name!r} is recorded only up to {limit}")


def _children(value: Any) -> Children | None:
    """None for a leaf. Only its type is asked anything, so an array that nobody wants is never touched."""
    kind = type(value)
    if kind is dict:
        return value.items()  # type: ignore[no-any-return]
    if issubclass(kind, _PLAIN) or any(hasattr(kind, method) for method in _ARRAY_METHODS):
        return None
    if issubclass(kind, Mapping):
        return value.items()  # type: ignore[no-any-return]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return zip(kind._fields, value, strict=False)
    if issubclass(kind, list | tuple | deque):
        return None if _is_one_array(value) else enumerate(value)
    if (children := _pytree_children(value)) is not None:  # Before dataclasses: it knows the static fields.
        return children
    if dataclasses.is_dataclass(kind):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(kind)]
    return vars(value).items() if kind is SimpleNamespace else None


def _is_one_array(items: Any) -> bool:
    """Plain numbers, in any depth of lists. So is a list of tensors with no axes, such as of losses."""
    if type(items) is list and items and all(getattr(item, "shape", None) == () for item in items):
        return not any(map(is_tracer, items))  # Each of those is refused, due or not.
    rows = [items]
    for _ in range(MAX_DEPTH):
        kinds = set(map(type, chain.from_iterable(rows)))
        if all(issubclass(kind, _PLAIN) for kind in kinds):
            return True
        if not kinds <= {list, tuple}:
            return False
        rows = list({id(row): row for row in chain.from_iterable(rows)}.values())
    return False


def _pytree_children(value: Any) -> Children | None:
    flatten = getattr(sys.modules.get("jax.tree_util"), "tree_flatten_with_path", None)
    if flatten is None or value is None:
        return None
    children, _ = flatten(value, is_leaf=lambda each: each is not value)
    if children and not children[0][0]:
        return None  # With no path, it is the value itself.
    return [(_pytree_key(path[0]), child) for path, child in children]


def _pytree_key(entry: Any) -> object:
    return next((getattr(entry, field) for field in ("key", "name", "idx") if hasattr(entry, field)), entry)


def _label(key: object, place: int) -> str:
    """The same in every run, which an object's address is not."""
    if isinstance(key, enum.Enum):
        key = key.name
    if isinstance(key, tuple):
        return "/".join(_label(part, place) for part in key)
    text = str(key) if key is None or isinstance(key, _PLAIN) else str(place)
    return text if text.isascii() else text.encode(errors="replace").decode()


def _holds_numbers(leaf: Any) -> bool:
    while isinstance(leaf, list | tuple | deque):
        if not leaf:
            return False
        leaf = leaf[0]
    if isinstance(leaf, str | bytes | type):
        return False
    if getattr(getattr(leaf, "dtype", None), "names", None) == ("float0",):
        return False  # JAX's stand-in for the gradient of an integer.
    return isinstance(leaf, Number) or any(hasattr(type(leaf), each) for each in ("shape", *_ARRAY_METHODS))
