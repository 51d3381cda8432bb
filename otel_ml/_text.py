"""Numbers and paths as people read them."""

from __future__ import annotations

import math
import re
import shlex
import sys


def number(value: float) -> str:
    """About three digits, in at most 9 characters: `0.0123`, `12.3`, `1,234`, `1.2e-05`, `NaN`."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    size = abs(value)
    if size < 999_999.5 and (size >= 99.95 or value == int(value)):
        return f"{round(value):,}"
    return f"{value:#.3g}" if 0.0009995 <= size < 99.95 else f"{value:.1e}"


def finite_or_text(value: float) -> float | str:
    """For JSON, which has no NaN or infinity."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def duration(seconds: float) -> str:
    """`840 µs`, `12.3 ms`, `4.50 s`, `3m 05s`, `2h 10m`."""
    if not math.isfinite(seconds):
        return number(seconds)
    for unit, size, limit in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 59.95)):
        amount = seconds / size
        if abs(amount) < limit:
            decimals = 0 if unit == "µs" or amount >= 99.95 else 1 if amount >= 9.995 else 2
            return f"{amount:.{decimals}f} {unit}"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {rest:02}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,}h {minutes:02}m"


def percent(share: float) -> str:
    """A share of 1 as a whole percentage, which says 0% and 100% only when it means them."""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    """`1 step`, `1,200 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shell_word(path: str) -> str:
    """To be pasted into a command. Windows' `cmd` knows no single quotes."""
    if sys.platform != "win32":
        return shlex.quote(path)
    return path if re.fullmatch(r"[\w.:/\\-]+", path) else f'"{path}"'
