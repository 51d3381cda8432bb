"""The SDK raises for an attribute limit that is no count, even as it is imported. We go on without it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_NAME = re.compile(r"OTEL_(SPAN_|EVENT_|LINK_)?(ATTRIBUTE_(COUNT|VALUE_LENGTH)|EVENT_COUNT|LINK_COUNT)_LIMIT")


def problems() -> dict[str, str]:
    """What is wrong, by variable."""
    return {
        name: f"{name} must be a whole number, 0 or more, not {value!r}"
        for name in filter(_NAME.fullmatch, list(os.environ))
        if not re.fullmatch(r"\s*(\+?[0-9]{1,18})?\s*", value := os.environ.get(name, ""))
    }


@contextmanager
def only_good() -> Iterator[None]:
    """The SDK has no way to be told that a variable should not be read."""
    hidden = {name: os.environ.pop(name) for name in problems()}
    try:
        yield
    finally:
        os.environ.update(hidden)


def let_sdk_import() -> None:
    """The import is slow, so where nothing is wrong it is left until it is needed."""
    if problems():
        with only_good():
            import_module("opentelemetry.sdk.trace")
