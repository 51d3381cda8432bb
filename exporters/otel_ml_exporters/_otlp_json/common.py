"""Values, attributes, resources and scopes. Every function returns a piece of JSON text."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
from typing import Any, TypeVar

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from otel_ml.telemetry.points import SeriesAttributes

__all__ = ["INT64", "attribute_list", "double", "quote", "resource_head", "scope_head", "series_attributes"]

Attributes = Mapping[str, Any] | None
T = TypeVar("T")

INT64 = range(-(2**63), 2**63)
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}

# Room for every tensor of a large model in a few collections, at a few megabytes.
_MAX_SERIES = 16_384
_MAX_OWNERS = 256
# Longer text is a message or a stack trace: it does not repeat, and would hold memory.
_MAX_CACHED_TEXT = 256

_series: dict[tuple[object, ...], str] = {}


def double(value: float) -> str:
    text = repr(float(value))
    return _NOT_FINITE.get(text, text)


def _any_value(value: object) -> str:
    if isinstance(value, bool):
        return '{"boolValue":true}' if value else '{"boolValue":false}'
    if isinstance(value, str):
        return f'{{"stringValue":{quote(value)}}}'
    if isinstance(value, int) and int(value) in INT64:
        return f'{{"intValue":"{int(value)}"}}'
    if isinstance(value, float):
        return f'{{"doubleValue":{double(value)}}}'
    if value is None:
        return "{}"
    if isinstance(value, bytes):
        return f'{{"bytesValue":"{b64encode(value).decode()}"}}'
    if isinstance(value, Sequence):
        return f'{{"arrayValue":{{"values":[{",".join(map(_any_value, value))}]}}}}'
    if isinstance(value, Mapping):
        return f'{{"kvlistValue":{{"values":{attribute_list(value)}}}}}'
    return _any_value(str(value))


def _pair(key: object, value: object) -> str:
    return f'{{"key":{quote(str(key))},"value":{_any_value(value)}}}'


_repeated_pair = lru_cache(maxsize=4096)(_pair)


def _repeats(value: object) -> bool:
    """Whether a value can be a cache key. Only exact types can: 1, 1.0 and True are equal keys."""
    return type(value) is int or (type(value) is str and len(value) <= _MAX_CACHED_TEXT)


def attribute_list(attributes: Attributes) -> str:
    if not attributes:
        return "[]"
    pairs = [_repeated_pair(k, v) if _repeats(v) else _pair(k, v) for k, v in attributes.items()]
    return f"[{','.join(pairs)}]"


def series_attributes(attributes: Attributes) -> str:
    """As `attribute_list`, for a metric's attributes, which come back whole at every export."""
    if type(attributes) is SeriesAttributes:
        attributes.json = attributes.json or attribute_list(attributes)
        return attributes.json
    if not attributes:
        return "[]"
    values = attributes.values()
    key = (*attributes, *values, *map(type, values))
    try:
        return _series[key]
    except (KeyError, TypeError):
        text = attribute_list(attributes)
    if all(map(_repeats, values)):
        if len(_series) >= _MAX_SERIES:
            _series.clear()
        _series[key] = text
    return text


def _cached_by_identity(encode: Callable[[T], str]) -> Callable[[T], str]:
    """Hashing a Resource serialises it, which is the very work that the cache should save."""
    # Holding the object keeps its id from passing to another.
    seen: dict[int, tuple[T, str]] = {}

    def cached(owner: T) -> str:
        entry = seen.get(id(owner))
        if entry is None:
            if len(seen) >= _MAX_OWNERS:
                seen.clear()
            entry = seen[id(owner)] = owner, encode(owner)
        return entry[1]

    return cached


def _schema_url(url: str | None) -> str:
    return f',"schemaUrl":{quote(url)}' if url else ""


@_cached_by_identity
def resource_head(resource: Resource) -> str:
    """The members that open a ResourceSpans or ResourceMetrics."""
    return (
        f'"resource":{{"attributes":{attribute_list(resource.attributes)}}}{_schema_url(resource.schema_url)}'
    )


@_cached_by_identity
def scope_head(scope: InstrumentationScope | None) -> str:
    """The members that open a ScopeSpans or ScopeMetrics."""
    if scope is None:
        return '"scope":{}'
    members = f'"name":{quote(scope.name or "")}'
    if scope.version:
        members += f',"version":{quote(str(scope.version))}'
    if scope.attributes:
        members += f',"attributes":{attribute_list(scope.attributes)}'
    return f'"scope":{{{members}}}{_schema_url(scope.schema_url)}'
