"""Pieces of the findings' sentences."""

from __future__ import annotations

from collections.abc import Sequence

from otel_ml._text import number


def listed(names: Sequence[str], most: int = 3) -> str:
    """`a`, `a and b`, `a, b, c and 4 more`."""
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most + 1 else list(names)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def times(ratio: float) -> str:
    return f"{ratio:.1f} times" if ratio < 9.95 else f"{number(round(ratio) if ratio < 1e6 else ratio)} times"


def between(first: int, last: int) -> str:
    return f"at step {first:,}" if first == last else f"from step {first:,} to {last:,}"


def size(count: float) -> str:
    """Bytes, as `340 kB` or `1.25 GB`."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{number(count / scale)} {unit}"
    return f"{count:.0f} bytes"


def rate_now(learning_rate: float) -> str:
    """To follow "the learning rate". Nothing if it is NaN, which stands for unknown."""
    return f" (now {number(learning_rate)})" if learning_rate == learning_rate else ""
