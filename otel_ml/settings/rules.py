"""The form of the settings that diagnosis takes. It alone knows the rules, so each item keeps its source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from otel_ml.settings import values
from otel_ml.settings.given import Given

Choices = tuple[tuple[str, Given], ...]


def choices(given: Given) -> Choices:
    """From `input_bound.share=0.5,overfit=off`, or from a table, which may have a table for each rule."""
    return tuple(
        (key := name.strip().lower().replace("-", "_"), Given(f"{given.key}[{key[:80]}]", value, given.file))
        for name, value in _pairs(given, "")
    )


def listed(given: Given) -> tuple[Given, ...]:
    return tuple(values.items(given))


def finite_number(given: Given) -> float:
    if not math.isfinite(number := values.as_number(given.value)):
        raise given.refuse("a number")
    return number


def _pairs(given: Given, prefix: str) -> Iterator[tuple[str, object]]:
    if isinstance(given.value, Mapping):
        for key, value in given.value.items():
            if isinstance(value, Mapping) and not prefix:
                yield from _pairs(given.part(value), f"{key}.")
            else:
                yield f"{prefix}{key}", value
        return
    for item in values.items(given):
        name, equals, value = str(item.value).partition("=")
        if not (isinstance(item.value, str) and equals):
            raise item.refuse("RULE.THRESHOLD=NUMBER or RULE=off, as in input_bound.share=0.5")
        yield name, value.strip()
