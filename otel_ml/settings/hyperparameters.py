"""Copy the user's hyperparameters into something that strict JSON can hold."""

from __future__ import annotations

import dataclasses
import enum
import math
import sys
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from otel_ml._text import finite_or_text
from otel_ml.settings.given import Given

_MAX_DEPTH = 12
# A vocabulary or a data set kept in a config must not end up in the run's files.
_MAX_ITEMS = 1000
_MAX_TEXT = 1000


def hyperparameters(given: Given) -> dict[str, Any]:
    if _fields(given.value) is None:
        raise given.refuse("a mapping, an argparse.Namespace or a dataclass")
    try:
        return dict(_plain(given.value, ()))
    except Exception as error:
        raise given.refuse("readable", f"{type(error).__name__}: {error}") from error


def _fields(value: Any) -> Mapping[Any, Any] | None:
    # Nobody can hold a Namespace unless argparse is loaded, so there is no need to load it.
    namespace = getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (namespace, SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return None


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, enum.Enum):
        return _plain(value.value, parents) if isinstance(value.value, str) else value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return finite_or_text(float(value))
    if (fields := _fields(value)) is not None:
        if len(fields) > _MAX_ITEMS and len(parents) > 1:
            return _too_long(value, len(fields))
        return {_text(key): _plain(item, parents) for key, item in fields.items()}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | bytearray):
        if len(value) > _MAX_ITEMS:
            return _too_long(value, len(value))
        return [
            _plain(item, parents) for item in (sorted(value, key=_text) if isinstance(value, Set) else value)
        ]
    return _array_or_text(value, parents)


def _array_or_text(value: Any, parents: tuple[int, ...]) -> Any:
    try:
        size = math.prod(value.shape)
        return _plain(value.tolist(), parents) if size <= _MAX_ITEMS else _too_long(value, size)
    except Exception:  # Not an array, or one with no data.
        return _text(value)


def _too_long(value: object, size: int) -> str:
    return f"<{type(value).__name__} of {size} items>"


def _text(value: object) -> str:
    try:
        text = str(value)
    except Exception:
        return f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}..."
