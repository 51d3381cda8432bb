"""JSON text for the classes here. The parser loads on first use, as they are imported at start-up."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def dumps(fields: Mapping[str, Any]) -> str:
    import json

    return json.dumps(fields)


def loads(text: str | bytes) -> Any:
    import json

    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def as_object(value: object, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(value).__name__}")
    return value
